"""Stochastic rounding to 16 bits, with noise from a hash, so that there is no generator state to checkpoint.

The reference and the kernel share these functions. Every integer here is a uint32, and every float a float32. A rounded
value is still a float32, which the cast to its 16-bit dtype then leaves as it is.
"""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._adamw.rule import Leaf, Results, Variant

_GOLDEN = np.uint32(0x9E3779B9)  # 2^32 over the golden ratio
_FLOAT32 = np.finfo(np.float32)


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer: a bijection in which each input bit flips each output bit half the time."""
    x = (x ^ lax.shift_right_logical(x, np.uint32(16))) * np.uint32(0x85EBCA6B)
    x = (x ^ lax.shift_right_logical(x, np.uint32(13))) * np.uint32(0xC2B2AE35)
    return x ^ lax.shift_right_logical(x, np.uint32(16))


def fold_in(key: jax.Array, value: jax.Array) -> jax.Array:
    """A key that is unrelated to that of any other `value`, or any other `key`."""
    return _mix(key + _mix(value + _GOLDEN))  # The sum keeps zero from hashing to zero.


def for_step(count: jax.Array) -> jax.Array:
    """The key of a step.

    It is the same on every device of a `shard_map` or `pmap`. There, types cannot tell shards from replicas that were
    gathered or marked as varying. Replicas must round alike, and shards that share their noise are still unbiased.
    """
    return fold_in(jnp.uint32(0), count.astype(jnp.uint32))


def for_shard(key: jax.Array, axes: tuple[Hashable, ...]) -> jax.Array:
    """A key that differs along these mesh axes."""
    return fold_in(key, lax.axis_index(axes).astype(jnp.uint32) if axes else jnp.uint32(0))


def noise_of(leaf_key: jax.Array, element: jax.Array) -> Results[jax.Array]:
    """Three words whose upper halves are uniform, and independent in pairs.

    They come from one hash. With 16-bit arrays, a hash for each would bring the kernel near the card's integer rate.
    """
    word = _mix(leaf_key ^ element)  # With a sum here, ptxas takes 15 more registers.
    return Results(output=word * _GOLDEN, mu=lax.shift_left(word, np.uint32(16)), nu=word)


def _truncate_with_noise(x: jax.Array, dropped_bits: int, noise: jax.Array) -> jax.Array:
    """Adds noise to the last bits of `x`, and drops them. It carries into the others in proportion to their value."""
    bits = lax.bitcast_convert_type(x, jnp.uint32) + lax.shift_right_logical(noise, np.uint32(32 - dropped_bits))
    return lax.bitcast_convert_type(bits & ~np.uint32(2**dropped_bits - 1), jnp.float32)


def round_value(x: jax.Array, dtype: np.dtype, noise: jax.Array) -> jax.Array:
    """One of the two neighbours of `x` in `dtype`, chosen in proportion to its nearness."""
    info = jnp.finfo(dtype)
    dropped_bits = _FLOAT32.nmant - info.nmant
    magnitude = jnp.abs(x)
    if info.minexp == _FLOAT32.minexp:
        rounded = _truncate_with_noise(x, dropped_bits, noise)
    else:
        # float16's subnormals are spaced like its least normal numbers, so they are rounded among those.
        least_normal = np.float32(info.smallest_normal)
        away_from_zero = jnp.where(x < 0.0, -least_normal, least_normal)
        shift = jnp.where(magnitude < least_normal, away_from_zero, np.float32(0))
        rounded = _truncate_with_noise(x + shift, dropped_bits, noise) - shift
    # What has no finite neighbour on each side is left to the cast. So noise never makes an infinity, or unmakes a NaN.
    return jnp.where(magnitude < np.float32(info.max), rounded, x)


def round_update(update: jax.Array, param: jax.Array, dtype: np.dtype, noise: jax.Array) -> jax.Array:
    """The update that takes `param` to its rounded sum with `update`.

    `dtype` holds it exactly, unless the update more than halves or doubles the parameter. Nothing small is lost then.
    """
    target = round_value(param + update, dtype, noise)
    return jnp.where(target == param, np.float32(0), target - param)  # An infinite parameter must not become NaN.


def round_results(
    results: Results[jax.Array], param: jax.Array, dtypes: Leaf[np.dtype], variant: Variant, noise: Results[jax.Array]
) -> Results[jax.Array]:
    """Rounds those of `results` that `variant` wants rounded. `param` is the parameter before the step."""
    is_stochastic = variant.is_stochastic(dtypes)
    output, mu, nu = results
    if is_stochastic.output and variant.applies:
        output = round_value(output, dtypes.param, noise.output)
    elif is_stochastic.output:
        output = round_update(output, param, dtypes.param, noise.output)
    if is_stochastic.mu:
        mu = round_value(mu, dtypes.mu, noise.mu)
    if is_stochastic.nu:
        nu = round_value(nu, dtypes.nu, noise.nu)
    return Results(output, mu, nu)
