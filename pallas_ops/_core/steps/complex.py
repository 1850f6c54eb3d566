"""Complex numbers as pairs of float32 values."""

import dataclasses

from pallas_ops._core.steps import functions
from pallas_ops._core.steps.program import Value


@dataclasses.dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value

    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imag)

    def scaled(self, factor: Value) -> "Complex":
        return Complex(self.real * factor, self.imag * factor)

    def equals(self, other: "Complex") -> Value:
        return self.real.equals(other.real) & self.imag.equals(other.imag)

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imag - other.imag)

    def __neg__(self) -> "Complex":
        return Complex(-self.real, -self.imag)

    def __mul__(self, other: "Complex") -> "Complex":
        real = self.real * other.real - self.imag * other.imag
        return Complex(real, self.real * other.imag + self.imag * other.real)

    def __truediv__(self, other: "Complex") -> "Complex":
        inverse = 1 / abs(other)  # Its square could leave float32's range.
        return (self * other.conjugate().scaled(inverse)).scaled(inverse)

    def __abs__(self) -> Value:
        larger, smaller = (abs(self.real).apply(name, abs(self.imag)) for name in ("max", "min"))
        ratio = larger.equals(smaller).select(1, smaller / larger)
        return larger * functions.sqrt(ratio * ratio + 1)

    def exp(self) -> "Complex":
        return Complex(functions.cos(self.imag), functions.sin(self.imag)).scaled(functions.exp(self.real))

    def log(self) -> "Complex":
        return Complex(functions.log(abs(self)), functions.atan2(self.imag, self.real))

    def integer_power(self, exponent: int) -> "Complex":
        if exponent <= 0:
            one = Complex(self.real.like(1), self.real.like(0))
            return one / self.integer_power(-exponent) if exponent else one
        if exponent == 1:
            return self
        root = self.integer_power(exponent // 2)
        return root * root * self if exponent % 2 else root * root
