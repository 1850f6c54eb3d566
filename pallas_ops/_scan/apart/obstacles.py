"""Says when a step cannot be taken apart, because its pieces would fail or would compute something else."""

import collections

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, unmapped_aval

from pallas_ops._core.steps.translate import where
from pallas_ops._core.trees import Arrays
from pallas_ops._scan.apart.body import function_of, has_own_gradient, is_fused, nested, variables
from pallas_ops._scan.apart.split import Split

# Parts of primitives' names. Under `vmap` these would run both branches, or every step as long as the longest.
_IN_TURN = "cond", "while", "scan", "callback", "ffi_call", "pallas_call", "shard_map", "rng_", "custom_partitioning"


def obstacle(split: Split) -> str | None:
    """What a glance at the equations shows."""
    for equation in nested(split.outside):
        # Keys of the kind "rbg" give other numbers under `vmap`.
        has_other_keys = any("rbg" in str(getattr(x.aval, "dtype", "")) for x in equation.invars)
        if has_other_keys or any(part in equation.primitive.name for part in _IN_TURN):
            return f"{where(equation)} has to run one step at a time"

    # A rule such as gradient clipping is not linear, so it must see each step's whole cotangent, and see it once.
    everywhere = [*split.outside, *(equation for loop in split.loops for equation in loop.equations)]
    copies = collections.Counter(result for equation in everywhere for result in equation.outvars)
    for number in split.body.needed_for([*split.body.new_carry, *split.body.ys]):
        equation = split.body.equations[number]
        result = equation.outvars[0]
        if (result in split.body.fixed or copies[result] > 1) and has_own_gradient(equation):
            return f"the rule of {where(equation)} has to run once in each step"
    return None


def failure(split: Split) -> str | None:
    """What only a trial shows: JAX lacks `vmap` for some operations, and for some in their derivatives."""
    for equation in split.outside:
        if not is_fused(equation) and equation.primitive.name != "dot_general":
            try:
                _trace_for_two_steps(split, equation)
            except Exception as error:  # A user's rule may raise anything.
                return f"{where(equation)} has to run one step at a time ({type(error).__name__} under vmap)"
    return None


def _trace_for_two_steps(split: Split, equation: JaxprEqn) -> None:
    inputs = variables(equation.invars)
    axes = [None if x in split.body.fixed else 0 for x in inputs]
    mapped = jax.vmap(function_of(inputs, [equation], equation.outvars), axes)

    def floats(*operands: jax.Array) -> Arrays:
        return [y for y in mapped(*operands) if jnp.issubdtype(y.dtype, jnp.inexact)]

    def both_passes(*operands: jax.Array) -> Arrays:
        results, pull_back = jax.vjp(floats, *operands)
        return pull_back(results)

    jax.make_jaxpr(both_passes)(*(unmapped_aval(2, axis, x.aval) for x, axis in zip(inputs, axes, strict=True)))
