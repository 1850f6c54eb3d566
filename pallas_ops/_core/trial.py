"""A small launch that must come out right before `None` takes the kernels on a card that they have not run on."""

import functools
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from pallas_ops._core import compat
from pallas_ops._core.card import WARP, WARPGROUP, Card


@functools.cache
def passes(device: jax.Device, card: Card) -> bool:
    """Runs once a process, and warns if it fails."""
    try:
        with ThreadPoolExecutor(1) as thread:  # which is outside the caller's trace, mesh and settings
            thread.submit(_check, device, card).result()
    except Exception as error:
        message = f"pallas_ops runs on XLA, because a trial of its kernels failed on {card.name}: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    return True


def _check(device: jax.Device, card: Card) -> None:
    x = np.random.default_rng(0).integers(-4, 5, (WARPGROUP // WARP, 16, 16)).astype(jnp.bfloat16)
    with compat.lowering_kernels(card.capability):
        got = jax.jit(functools.partial(launch, card))(jax.device_put(x, device))
    exact = x.astype(np.float32)
    if not np.array_equal(jax.device_get(got), (exact @ exact[:, :8].mT).sum(2)):
        raise ArithmeticError("it gave wrong values")


def launch(card: Card, x: jax.Array) -> jax.Array:
    """Each warp copies a matrix to the far end of shared memory, multiplies it by its top half, and sums the rows."""
    from pallas_ops._core import simt

    def body(thread: simt.Thread, source: simt.Pointer, sums: simt.Pointer, shared: simt.Pointer) -> None:
        lane = thread.lane
        stage = (shared + (card.shared_bytes - x.nbytes)).view(x.dtype)
        simt.copy_async(stage + 8 * thread.index, source + 8 * thread.index, 8)
        simt.commit_copies()
        simt.wait_copies(0)
        simt.sync_block()
        a = simt.load_matrices(stage + (256 * thread.warp + 16 * (lane & 15) + 8 * (lane >> 4)))
        product = simt.mma([0.0] * 4, a, a[::2], x.dtype)
        rows = simt.across_lanes([product[0] + product[1], product[2] + product[3]], (1, 2))
        for half, total in enumerate(rows):
            simt.store(sums + (16 * thread.warp + (lane >> 2)) + 8 * half, [total], lane & 3 == 0)

    result = jax.ShapeDtypeStruct(x.shape[:2], jnp.float32)
    return simt.launch(body, name="trial", blocks=1, shared_bytes=card.shared_bytes, inputs=x, outputs=result)
