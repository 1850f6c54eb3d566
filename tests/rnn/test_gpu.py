"""The GRU's kernels on a real GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops
from tests.rnn import oracle
from tests.support.accuracy import BOUNDS, DTYPES, assert_close, assert_same_bits

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("batch", "steps", "hidden", "dtype"),
    [
        (1, 1, 1, "float32"),
        (3, 5, 13, "float16"),
        (5, 9, 97, "bfloat16"),
        (9, 6, 257, "float32"),
        (2, 3, 1023, "bfloat16"),
    ],
)
def test_small_odd_shapes(batch, steps, hidden, dtype):
    """Small enough to run under compute-sanitizer."""
    oracle.check(
        oracle.problem(batch, steps, hidden, dtype, features=None, lengths=[steps, *range(batch - 1)], resets=True)
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("batch", "hidden"), [(7, 64), (300, 128), (20, 200), (700, 256), (33, 384), (250, 512), (17, 640), (33, 1024)]
)
def test_every_plan_in_every_dtype(batch, hidden, dtype):
    """Each plan meets each set of options in one dtype."""
    variant = (DTYPES.index(dtype) + batch) % 3
    masks = {"lengths": True, "resets": True} if variant else {}
    without = ["bias", "recurrent_bias", "initial_carry"] if variant == 2 else []
    case = oracle.problem(batch, 21, hidden, dtype, without=without, **masks)
    oracle.check(case, reverse=variant == 1, time_major=variant == 2)


@pytest.mark.parametrize(
    ("batch", "hidden", "dtype"), [(64, 100, "float32"), (64, 512, "bfloat16"), (64, 1000, "float32")]
)
def test_a_hundred_runs_give_the_same_bits(batch, hidden, dtype):
    case = oracle.problem(batch, 50, hidden, dtype, lengths=True)
    first = jax.device_get(oracle.check(case))
    case = jax.device_put(case)
    for _ in range(99):
        assert_same_bits(oracle.actual(*case, implementation="mosaic", reverse=False), first)


@pytest.mark.parametrize(("hidden", "dtype"), [(48, "bfloat16"), (320, "float32")])
def test_ten_thousand_steps(hidden, dtype):
    oracle.check(oracle.problem(2, 10_000, hidden, dtype))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_long_memory_and_cotangents_of_any_size(dtype):
    args, masks, cotangents = oracle.problem(4, 500, 160, dtype)
    args["bias"][160:320] = np.linspace(0, 9, 160)
    for scale in (1, 1e-12, 1e8):
        oracle.check((args, masks, tuple((c * scale).astype(c.dtype) for c in cotangents)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_xla_path_in_16_bits(dtype):
    oracle.check(oracle.problem(40, 21, 72, dtype, lengths=True, resets=True), "xla")


def test_seeds_under_vmap():
    cases = [oracle.problem(32, 12, 128, lengths=True, seed=seed) for seed in range(16)]
    batched = jax.vmap(lambda *case: oracle.actual(*case, implementation="mosaic"))
    want = jax.tree.map(lambda *ys: np.stack(ys), *(oracle.expected(*case) for case in cases))
    assert_close(jax.jit(batched)(*jax.tree.map(lambda *xs: np.stack(xs), *cases)), want, BOUNDS["float32"])


def test_the_default_uses_the_kernels_on_the_gpu_and_xla_on_the_cpu():
    case = oracle.problem(4, 30, 32)
    assert "mosaic_gpu" in oracle.actual.lower(*case, implementation=None).as_text()
    oracle.check(jax.device_put(case, jax.devices("cpu")[0]), None)


@pytest.mark.usefixtures("most_of_the_memory")
def test_more_than_two_billion_elements():
    args, _, cotangents = case = oracle.problem(2, 64, 128, "bfloat16", features=None)
    batch = 2**31 // (64 * 3 * 128) + 10

    @jax.jit
    def last_rows(args, cotangents):
        def tall(rows):
            return jnp.pad(rows, [(batch - 2, 0)] + [(0, 0)] * (rows.ndim - 1))

        def run(gates, start):
            weights = args["recurrent_kernel"], args["recurrent_bias"]
            return pallas_ops.gru_scan(gates, *weights, initial_carry=start, implementation="mosaic")

        results, pull_back = jax.vjp(run, tall(args["input_gates"]), tall(args["initial_carry"]))
        return [y[-2:] for y in (*results, *pull_back(tuple(map(tall, cotangents))))]

    results, grads = oracle.expected(*case)
    assert_close(
        last_rows(args, cotangents), [*results, grads["input_gates"], grads["initial_carry"]], BOUNDS["bfloat16"]
    )
