"""Functions of float32 values, from the GPU's own instructions.

Those give `2 ** x`, `log2(x)`, reciprocals and square roots to about an ulp of 1, and take subnormal numbers for zero.
Where a result is small, that would leave few of its digits, so a short series takes over. Nothing branches: both forms
are computed, and one is selected.
"""

import math
from collections.abc import Sequence

from pallas_ops._core.steps.program import Operand, Value

_LN2 = math.log(2)
_TURNS_PER_RADIAN = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10  # 2 ** 176 / (2π)
# erfc(x) = exp(-x²) · t · P(t - 1/2), with t = 2 / (2 + x). This P is a least-squares fit, within 6e-8 up to x = 10.
_ERFC = (
    0.510791372,
    0.687160841,
    0.558939132,
    0.145749598,
    -0.171870835,
    -0.103145877,
    0.0954726331,
    0.0490298047,
    -0.0601331716,
)


def polynomial(x: Value, coefficients: Sequence[Operand]) -> Value:
    """Lowest power first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def reciprocal(x: Value) -> Value:
    return x.apply("rcp")


def sqrt(x: Value) -> Value:
    return x.apply("sqrt")


def with_sign_of(sign: Value, magnitude: Value) -> Value:
    return sign.apply("copysign", magnitude)


def bits_of(x: Value) -> Value:
    return x.builder.apply("bitcast", x, kind="s32")


def is_negative(x: Value) -> Value:
    """Whether the sign bit is set, as it is in -0."""
    return bits_of(x) < 0


def is_finite(x: Value) -> Value:
    return abs(x) < math.inf


def sign(x: Value) -> Value:
    return (x > 0).select(x.like(1), (x < 0).select(-1, x))


def round_away_from_zero(x: Value) -> Value:
    whole = x.apply("trunc")
    return (abs(x - whole) >= 0.5).select(whole + sign(x), whole)


def integer_power(x: Value, exponent: int) -> Value:
    if exponent < 0:
        return 1 / integer_power(x, -exponent)
    if exponent < 2:
        return x if exponent else x.like(1)
    root = integer_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def exp(x: Value) -> Value:
    return (x * (1 / _LN2)).apply("ex2")


def expm1(x: Value) -> Value:
    series = x * polynomial(x, [1 / math.factorial(n) for n in range(1, 9)])
    return (abs(x) < 0.5).select(series, exp(x) - 1)


def _logarithm(x: Value, less_one: Value) -> Value:
    """Near 1, log(x) = 2 atanh(s) with s = (x - 1) / (x + 1), which is a quick series."""
    s = less_one * reciprocal(less_one + 2)
    series = s * polynomial(s * s, [2 / n for n in range(1, 11, 2)])
    return (abs(less_one - 0.125) < 0.5).select(series, x.apply("lg2") * _LN2)


def log(x: Value) -> Value:
    return _logarithm(x, x - 1)


def log1p(x: Value) -> Value:
    return _logarithm(x + 1, x)


def logistic(x: Value) -> Value:
    return reciprocal(1 + (x * (-1 / _LN2)).apply("ex2"))


def power(x: Value, y: Value) -> Value:
    """With the special cases of C's `pow`."""
    magnitude = exp(y * log(abs(x)))
    is_whole = y.apply("trunc").equals(y)
    is_odd = is_whole & (y * 0.5).apply("trunc").differs(y * 0.5)
    result = (is_negative(x) & is_odd).select(-magnitude, magnitude)
    result = ((x < 0) & is_finite(x) & ~is_whole).select(math.nan, result)
    is_one = y.equals(0) | x.equals(1) | (x.equals(-1) & abs(y).equals(math.inf))
    return is_one.select(1, result)


def cbrt(x: Value) -> Value:
    return with_sign_of(x, (abs(x).apply("lg2") * (1 / 3)).apply("ex2"))


def tanh(x: Value) -> Value:
    """Near ±1 it rounds only once, because slopes and GELU take their digits from what is left to 1."""
    series = x * polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return (abs(x) < 0.3).select(series, with_sign_of(x, 1 - 2 * logistic(abs(x) * -2)))


def cosh(x: Value) -> Value:
    root = exp(abs(x) * 0.5)  # Its square would overflow before the result does.
    return (root * 0.5) * root + 0.5 * reciprocal(root * root)


def sinh(x: Value) -> Value:
    return tanh(x) * cosh(x)


def _inverse_hyperbolic(magnitude: Value, near: Value) -> Value:
    """Both inverse functions come to log(2x) before x² overflows."""
    return (magnitude > 1e9).select(log(magnitude) + _LN2, log1p(near))


def asinh(x: Value) -> Value:
    return with_sign_of(x, _inverse_hyperbolic(abs(x), abs(x) + x * x / (1 + sqrt(x * x + 1))))


def acosh(x: Value) -> Value:
    return (x < 1).select(math.nan, _inverse_hyperbolic(x, (x - 1) + sqrt((x - 1) * (x + 1))))


def atanh(x: Value) -> Value:
    return with_sign_of(x, 0.5 * log1p(2 * abs(x) / (1 - abs(x))))


def _turns(x: Value) -> Value:
    """An angle in turns, less some whole turns, in float64.

    Each piece of 1 / (2π) has 29 bits, so its product with a float32 is exact, and so is that product's fraction.
    """
    wide = x.to("f64")
    total = wide.like(0)
    for shift in range(145, -1, -29):
        piece = (_TURNS_PER_RADIAN >> shift) % 2**29 * 2.0 ** (shift - 176)
        turns = wide * piece
        total += turns - turns.apply("rint")
    return total


def _sine_of_turns(turns: Value) -> Value:
    halves = (turns * 2).apply("rint")
    angle = ((turns * 2 - halves) * math.pi).to("f32")  # within ±π/2
    series = angle * polynomial(angle * angle, [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)])
    is_odd = (halves * 0.5).apply("rint").differs(halves * 0.5)
    return is_odd.select(-series, series)


def sin(x: Value) -> Value:
    return _sine_of_turns(_turns(x))


def cos(x: Value) -> Value:
    return _sine_of_turns(_turns(x) + 0.25)


def atan2(y: Value, x: Value) -> Value:
    larger, smaller = (abs(y).apply(name, abs(x)) for name in ("max", "min"))
    slope = larger.equals(smaller).select((larger > 0).select(1, 0), smaller / larger)  # also for 0/0 and ∞/∞
    halved = slope / (1 + sqrt(slope * slope + 1))  # the slope of half the angle
    angle = halved * polynomial(halved * halved, [2 * (-1) ** n / (2 * n + 1) for n in range(9)])
    angle = (abs(y) > abs(x)).select(math.pi / 2 - angle, angle)
    return with_sign_of(y, is_negative(x).select(math.pi - angle, angle))


def asin(x: Value) -> Value:
    return atan2(x, sqrt((1 - x) * (1 + x)))


def acos(x: Value) -> Value:
    return atan2(sqrt((1 - x) * (1 + x)), x)


def erfc(x: Value) -> Value:
    t = 2 * reciprocal(abs(x) + 2)
    tail = exp(-x * x) * t * polynomial(t - 0.5, _ERFC)
    return (x < 0).select(2 - tail, tail)


def erf(x: Value) -> Value:
    terms = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(8)]
    return (abs(x) < 0.7).select(x * polynomial(x * x, terms), with_sign_of(x, 1 - erfc(abs(x))))


def remainder(x: Value, y: Value) -> Value:
    """C's `fmod`. A quotient may have 277 bits, and each step in float64 takes 50 of them off exactly."""
    rest, divisor = abs(x).to("f64"), abs(y).to("f64")
    inverse = reciprocal(divisor)
    for scale in (2.0**bits for bits in range(250, -1, -50)):
        quotient = (rest * (inverse * (1 / scale))).apply("rint")
        rest = quotient.apply("fma", divisor * -scale, rest)
    rest = (rest < 0).select(rest + divisor, rest)
    return (abs(x) < abs(y)).select(x, with_sign_of(x, rest.to("f32")))
