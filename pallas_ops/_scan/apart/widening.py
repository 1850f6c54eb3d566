"""Makes the gradient of a 16-bit array that is broadcast a sum in float32.

JAX sums it in the array's own dtype. Outside the loops that sum runs over every step too, and XLA loses most of its
digits. The casts cost nothing, because XLA fuses them.
"""

import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from pallas_ops._core.steps.translate import type_of
from pallas_ops._scan.apart.body import Flattener, size, variables

_NARROW = jnp.bfloat16, jnp.float16
_BROADCASTING = "broadcast_in_dim", "add", "sub", "mul", "div", "max", "min", "pow", "select_n"


def widened(equations: Sequence[JaxprEqn], fixed: Collection[Var]) -> list[JaxprEqn]:
    """What is `fixed` broadcasts over the steps."""
    flattener = Flattener()
    for equation in equations:
        if equation.primitive.name in _BROADCASTING and _broadcasts_narrow_array(equation, fixed):
            flattener.add_in_place_of(equation, functools.partial(_in_float32, equation), equation.invars)
        else:
            flattener.equations.append(equation)
    return flattener.equations


def _broadcasts_narrow_array(equation: JaxprEqn, fixed: Collection[Var]) -> bool:
    (result,) = equation.outvars
    narrow = [x for x in variables(equation.invars) if type_of(x).dtype in _NARROW]
    return any(size(x) < size(result) or (x in fixed and result not in fixed) for x in narrow)


def _in_float32(equation: JaxprEqn, *operands: jax.Array) -> jax.Array:
    wide = [x.astype(jnp.float32) if x.dtype in _NARROW else x for x in operands]
    result = equation.primitive.bind(*wide, **equation.params)
    return lax.convert_element_type(result, type_of(equation.outvars[0]).dtype)
