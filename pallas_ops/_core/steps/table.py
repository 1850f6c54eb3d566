"""Each of JAX's elementwise primitives that the kernels have, by its name and by the kind of its operands.

A rule takes the primitive's operands, and those of its parameters that `PARAMETERS` lists. Derivatives need no rules:
JAX writes them in these same primitives.
"""

import math
import operator
from collections.abc import Callable

from jax import lax

from pallas_ops._core.steps import functions
from pallas_ops._core.steps.complex import Complex
from pallas_ops._core.steps.program import Value

type Rules = dict[str, Callable[..., Value | Complex]]

PARAMETERS = {"integer_pow": "y", "round": "rounding_method"}


def _instruction(name: str) -> Callable[..., Value]:
    return lambda x, *others: x.apply(name, *others)


def _round(x: Value, method: lax.RoundingMethod) -> Value:
    return x.apply("rint") if method == lax.RoundingMethod.TO_NEAREST_EVEN else functions.round_away_from_zero(x)


_SUMS_AND_PRODUCTS: Rules = {
    "add": operator.add,
    "add_any": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "square": lambda x: x * x,
    "eq": lambda x, y: x.equals(y),
}

_REAL: Rules = _SUMS_AND_PRODUCTS | {
    "ne": Value.differs,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "max": _instruction("max"),
    "min": _instruction("min"),
    "clamp": lambda low, x, high: x.apply("max", low).apply("min", high),
    "sign": functions.sign,
    "integer_pow": functions.integer_power,
}

_BITWISE: Rules = {"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert}

FLOAT: Rules = _REAL | {
    "div": operator.truediv,
    "rem": functions.remainder,
    "floor": _instruction("floor"),
    "ceil": _instruction("ceil"),
    "round": _round,
    "is_finite": functions.is_finite,
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "sqrt": functions.sqrt,
    "rsqrt": _instruction("rsqrt"),
    "cbrt": functions.cbrt,
    "pow": lambda x, y: functions.power(x, y.to("f32")),
    "exp": functions.exp,
    "exp2": _instruction("ex2"),
    "expm1": functions.expm1,
    "log": functions.log,
    "log2": lambda x: functions.log(x) * (1 / math.log(2)),
    "log1p": functions.log1p,
    "logistic": functions.logistic,
    "sin": functions.sin,
    "cos": functions.cos,
    "tan": lambda x: functions.sin(x) / functions.cos(x),
    "asin": functions.asin,
    "acos": functions.acos,
    "atan": lambda x: functions.atan2(x, x.like(1)),
    "atan2": functions.atan2,
    "sinh": functions.sinh,
    "cosh": functions.cosh,
    "tanh": functions.tanh,
    "asinh": functions.asinh,
    "acosh": functions.acosh,
    "atanh": functions.atanh,
    "erf": functions.erf,
    "erfc": functions.erfc,
    "complex": Complex,
    # JAX 0.12 writes some functions and derivatives with these.
    "fma": _instruction("fma"),
    "fmuladd": _instruction("fma"),
    "polynomial": lambda x, *coefficients: functions.polynomial(x, coefficients),
}

# The GPU's own tanh is within 2^-11, which is all that 16 bits can tell.
HALF: Rules = FLOAT | {"tanh": _instruction("tanh")}

INTEGER: Rules = (
    _REAL
    | _BITWISE
    | {
        # PTX leaves a division by zero open, and XLA does not.
        "div": lambda x, y: y.equals(0).select(-1, x / y),
        "rem": lambda x, y: y.equals(0).select(x, x.apply("rem", y)),
        "shift_left": _instruction("shl"),
        "shift_right_arithmetic": _instruction("shr"),
        "shift_right_logical": _instruction("shr_logical"),
    }
)

BOOLEAN: Rules = _BITWISE | {
    "eq": lambda x, y: ~(x ^ y),
    "ne": operator.xor,
    "max": operator.or_,
    "min": operator.and_,
}

COMPLEX: Rules = _SUMS_AND_PRODUCTS | {
    "ne": lambda x, y: ~x.equals(y),
    "div": operator.truediv,
    "real": lambda x: x.real,
    "imag": lambda x: x.imag,
    "conj": Complex.conjugate,
    "exp": Complex.exp,
    "log": Complex.log,
    "integer_pow": Complex.integer_power,
}

BY_DTYPE = {
    "float32": FLOAT,
    "bfloat16": HALF,
    "float16": HALF,
    "int32": INTEGER,
    "bool": BOOLEAN,
    "complex64": COMPLEX,
}
