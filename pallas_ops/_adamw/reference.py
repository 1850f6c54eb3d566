"""AdamW in plain JAX, a leaf at a time: the "xla" path."""

import functools
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._adamw import rounding, rule
from pallas_ops._adamw.rule import Corrections, Hyper, Leaf, LeafInfo, Results, Variant


def real_dtype(arrays: Iterable[jax.Array]) -> np.dtype:
    """The precision of arithmetic on `arrays`: float32, unless one of them has more."""
    return np.dtype(np.float64 if any(jnp.finfo(x.dtype).bits == 64 for x in arrays) else np.float32)


def _widened(x: jax.Array, real: np.dtype) -> jax.Array:
    return x.astype(np.result_type(real, np.complex64) if jnp.iscomplexobj(x) else real)


def _square(x: jax.Array) -> jax.Array:
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


_MATH = rule.Arithmetic(
    square=_square, sqrt=jnp.sqrt, divide=jnp.divide, inverse_of_one_minus_exp=lambda x: -1 / jnp.expm1(x)
)


@functools.partial(jax.jit, static_argnames="flag_nonfinite")
def _leaf_squares(grad: jax.Array, flag_nonfinite: bool) -> jax.Array:
    squares = _square(_widened(grad, real_dtype([grad])))
    return jnp.sum(jnp.where(jnp.isfinite(grad), squares, jnp.nan) if flag_nonfinite else squares)


def sum_of_squares(grads: Sequence[jax.Array], flag_nonfinite: bool) -> jax.Array:
    """With `flag_nonfinite`, an infinite gradient makes the sum NaN, which tells it from a sum that overflowed."""
    return functools.reduce(jnp.add, [_leaf_squares(grad, flag_nonfinite) for grad in grads])


def _noise_like(like: jax.Array, key: jax.Array, leaf_number: jax.Array) -> Results[jax.Array]:
    """Each element's noise, from its row-major position modulo 2^32."""
    positions = jnp.zeros_like(like, jnp.uint32)
    for axis, size in enumerate(like.shape):
        length = jnp.asarray(size if jax.export.is_symbolic_dim(size) else size % 2**32, jnp.uint32)
        positions = positions * length + lax.broadcasted_iota(jnp.uint32, like.shape, axis)
    return rounding.noise_of(rounding.fold_in(key, leaf_number), positions)


@jax.custom_jvp
def _straight_through(exact: jax.Array, rounded: jax.Array) -> jax.Array:
    """`rounded`, with the derivatives of `exact`, as after any cast."""
    return rounded


@_straight_through.defjvp
def _(primals: Sequence[jax.Array], tangents: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
    return _straight_through(*primals), tangents[0]


def _rounded(
    results: Results[jax.Array], leaf: Leaf[jax.Array], variant: Variant, noise: Results[jax.Array]
) -> Results[jax.Array]:
    dtypes = rule.dtypes_of(leaf)
    is_stochastic = variant.is_stochastic(dtypes)
    exact = Results(*(x.astype(jnp.float32) if flag else x for x, flag in zip(results, is_stochastic, strict=True)))
    param = _widened(leaf.param, np.dtype(np.float32))
    rounded = rounding.round_results(exact, param, dtypes, variant, noise)
    return Results(*map(_straight_through, exact, rounded))


@functools.partial(jax.jit, static_argnames=("decays", "variant"))  # so that leaves of one type are traced once
def _update_leaf(
    leaf: Leaf[jax.Array],
    hyper: Hyper[jax.Array],
    correct: Corrections,
    key: jax.Array | None,
    number: jax.Array,
    decays: bool,
    variant: Variant,
) -> Results[jax.Array]:
    dtypes = rule.dtypes_of(leaf)
    real = real_dtype(leaf)
    hyper, correct = jax.tree.map(lambda x: x.astype(real), (hyper, correct))
    wide = Leaf(*(_widened(x, real) for x in leaf))
    results = rule.advance(wide, dtypes, hyper, correct, _MATH, decays=decays, applies=variant.applies)
    if key is not None and any(variant.is_stochastic(dtypes)):
        results = _rounded(results, leaf, variant, _noise_like(results.output, key, number))
    results = Results(*(x.astype(dtype) for x, dtype in zip(results, variant.result_dtypes(dtypes), strict=True)))
    if not variant.may_skip:
        return results
    unchanged = Results(leaf.param if variant.applies else jnp.zeros_like(results.output), leaf.mu, leaf.nu)
    return jax.tree.map(functools.partial(jnp.where, hyper.skip != 0), unchanged, results)


def update_leaves(
    leaves: Sequence[Leaf[jax.Array]],
    infos: Sequence[LeafInfo],
    hyper: Hyper[jax.Array],
    count: jax.Array,
    key: jax.Array | None,
    variant: Variant,
) -> list[Results[jax.Array]]:
    """`count` includes this step, unless it is skipped. `key` is None if nothing is rounded stochastically."""
    steps = jnp.maximum(count, 1).astype(hyper.log_b1.dtype)
    correct = rule.corrections(hyper, steps, variant.nesterov, _MATH)
    # XLA would derive the corrections again for every element. A scalar leaf may: it then shares their launch.
    stored = lax.optimization_barrier(correct)
    key = None if key is None else rounding.for_shard(key, ())  # Elements are numbered across shards here.
    return [
        _update_leaf(
            leaf, hyper, stored if leaf.param.ndim else correct, key, np.uint32(info.number), info.decays, variant
        )
        for leaf, info in zip(leaves, infos, strict=True)
    ]


@jax.jit
def round_update(update: jax.Array, param: jax.Array, count: jax.Array, number: jax.Array) -> jax.Array:
    """Rounds an update that other transformations have changed since Adam made it. `param` has 16 bits."""
    exact = update.astype(jnp.float32)
    noise = _noise_like(exact, rounding.for_step(count), number)
    rounded = rounding.round_update(exact, param.astype(jnp.float32), param.dtype, noise.output)
    return _straight_through(exact, rounded).astype(update.dtype if update.dtype == param.dtype else jnp.float32)
