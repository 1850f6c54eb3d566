"""What a walk does with the elements that it visits.

A *partial* is what is known of some of a window's elements, for each channel of a thread's vector. A walk reads one for
each element, and joins them along the columns, then the lines and then the rows, always from first to last.
"""

import abc
import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._core import simt
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.simt import Bool, Float, Int
from pallas_ops._pool.kernels import instructions
from pallas_ops._pool.kernels.indexing import Bounds, Pointers, window
from pallas_ops._pool.kernels.instructions import Bits, Choice
from pallas_ops._pool.windows import COLUMNS, LINES, ROWS, Adaptive, Axis, ByAxis, Gather, Reduction, is_padded


@dataclasses.dataclass(frozen=True)
class Reducer[Partial](abc.ABC):
    gather: Gather
    dtype: np.dtype
    vector: int
    compares_bfloat16: bool  # whether the card has an instruction for that

    @property
    def target_dtypes(self) -> list[np.dtype]:
        """Of the values, and then of the codes if it saves any."""
        return [self.dtype, self.gather.code_dtype] if self.gather.saves_codes else [self.dtype]

    @abc.abstractmethod
    def empty(self) -> Partial:
        """The partial of no elements, to start from."""

    @abc.abstractmethod
    def read(self, source: Pointers, where: Bool) -> Partial:
        """The partial of one element, or with `where=False` of padding."""

    def placed(self, partial: Partial, axis: int, position: Int) -> Partial:
        """Tells a partial the source position that its elements share, before it is joined along that axis."""
        return partial

    @abc.abstractmethod
    def join(self, first: Partial, second: Partial, where: Bool = True) -> Partial:
        """With `where=False`, `second` lies outside the window, and was read as padding."""

    def extend(self, first: Partial | None, second: Partial, axis: int, position: Int, where: Bool) -> Partial:
        """`placed` and then `join`, unless `second` is the first of all."""
        second = self.placed(second, axis, position)
        return second if first is None else self.join(first, second, where)

    def settled(self, partial: Partial, target: ByAxis[Int]) -> Partial:
        """Tells a partial which target it is for. Until then it may serve several, and no loop can carry it."""
        return partial

    def result(self, partial: Partial, windows: ByAxis[Bounds]) -> Partial:
        """What to store, of a settled partial."""
        return partial

    @abc.abstractmethod
    def store(self, target: Pointers, partial: Partial, where: Bool) -> None: ...


class Sum(Reducer[Sequence[Float]]):
    """Sums and means, in float32.

    A mean divides each sum by the size of its window. Its gradient divides each term, by the size of that term's own.
    """

    def empty(self) -> Sequence[Float]:
        return [jnp.float32(0)] * self.vector

    def read(self, source: Pointers, where: Bool) -> Sequence[Float]:
        return simt.load(source.each[0], self.vector, where)

    def _share(self, axis: Axis, bounds: Bounds) -> Float:
        """What a window's length along one axis of the forward pass contributes to one over its size."""
        if self.gather.reduction is Reduction.SUM:
            return 1.0
        if self.gather.reduction is Reduction.MEAN_OF_INPUTS and is_padded(axis):
            # A window of padding alone has the mean 0/0, as in Flax. In the gradient it must add nothing.
            inputs = jnp.minimum(bounds.stop, axis.source) - jnp.maximum(bounds.start, 0)
            return simt.reciprocal(jnp.float32(jnp.maximum(inputs, 1 if self.gather.backward else 0)))
        if axis.shortest == axis.longest:
            return 1 / axis.shortest
        return jnp.where(bounds.stop - bounds.start == axis.shortest, 1 / axis.shortest, 1 / axis.longest)

    def _weighs_terms(self, number: int) -> bool:
        """Whether the division along an axis comes before the sum. One that is the same for all terms can wait."""
        axis = self.gather.axes[number].swapped
        varies = isinstance(axis, Adaptive) or (self.gather.reduction is Reduction.MEAN_OF_INPUTS and is_padded(axis))
        return self.gather.backward and varies

    def _weight(self, number: int, position: Int) -> Float:
        axis = self.gather.axes[number].swapped
        return self._share(axis, window(axis, position))

    def placed(self, partial: Sequence[Float], axis: int, position: Int) -> Sequence[Float]:
        if not self._weighs_terms(axis):
            return partial
        weight = self._weight(axis, position)
        return [value * weight for value in partial]

    def join(self, first: Sequence[Float], second: Sequence[Float], where: Bool = True) -> Sequence[Float]:
        return list(map(lax.add, first, second))

    def extend(
        self, first: Sequence[Float] | None, second: Sequence[Float], axis: int, position: Int, where: Bool
    ) -> Sequence[Float]:
        if first is None:
            return self.placed(second, axis, position)
        weight = self._weight(axis, position) if self._weighs_terms(axis) else 1.0
        return simt.fma(second, [weight] * self.vector, first)

    def result(self, partial: Sequence[Float], windows: ByAxis[Bounds]) -> Sequence[Float]:
        axes = (self.gather.transposed() if self.gather.backward else self.gather).axes
        numbers = [n for n in (COLUMNS, LINES, ROWS) if not self._weighs_terms(n)]
        shares = [self._share(axes[n], windows[n]) for n in numbers]
        factors = [share for share in shares if not (isinstance(share, float) and share == 1)]
        if not factors:
            return partial
        scale = functools.reduce(operator.mul, factors)
        return [value * scale for value in partial]

    def store(self, target: Pointers, partial: Sequence[Float], where: Bool) -> None:
        simt.store(target.each[0], partial, where)


class _OfWords[Partial](Reducer[Partial]):
    """A reducer that keeps values in the words in which they were loaded."""

    @property
    def _words(self) -> int:
        return ceil_div(self.vector * self.dtype.itemsize, 4)

    def _word(self, value: float) -> np.uint32:
        return np.full(4 // self.dtype.itemsize, value, self.dtype).view(np.uint32)[0]

    def _load(self, source: Pointers, where: Bool) -> list[simt.Word]:
        return simt.load_words(source.each[0], self.vector, where, otherwise=int(self._word(-np.inf)))

    def _store(self, pointer: simt.Pointer, words: Sequence[Bits], where: Bool) -> None:
        simt.store_words(pointer, list(map(jnp.asarray, words)), where, size=self.vector * pointer.dtype.itemsize)


class Maximum(_OfWords[Sequence[Bits]]):
    """Maxima of which no gradient is wanted."""

    def empty(self) -> Sequence[Bits]:
        return [self._word(-np.inf)] * self._words

    def read(self, source: Pointers, where: Bool) -> Sequence[Bits]:
        return self._load(source, where)

    def join(self, first: Sequence[Bits], second: Sequence[Bits], where: Bool = True) -> Sequence[Bits]:
        return instructions.maximum(first, second, self.dtype)

    def store(self, target: Pointers, partial: Sequence[Bits], where: Bool) -> None:
        self._store(target.each[0], partial, where)


def _code(gather: Gather, axis: int, position: Int, field_bits: int) -> Bits:
    """One axis's bits of a position's code, in every field of a word."""
    bits = gather.code_bits
    if bits[axis] == 0:
        return np.uint32(0)
    ones = (2**32 - 1) // (2**field_bits - 1)
    low_bits = simt.as_word(jnp.asarray(position) & (2 ** bits[axis] - 1))
    return low_bits * np.uint32(ones << sum(bits[axis + 1 :]))


def _union(a: Bits, b: Bits) -> Bits:
    """`a | b`. A code that is known at trace time is zero."""
    if isinstance(a, np.uint32):
        return b
    return a if isinstance(b, np.uint32) else a | b


class Argmax(_OfWords[Sequence[Choice]]):
    """Maxima, with their codes. As in lax, padding is -inf and may be chosen, and then no input gets the gradient."""

    def empty(self) -> Sequence[Choice]:
        # A NaN is dropped for whatever comes next, even -inf.
        return [Choice(self._word(-np.inf), held=self._word(np.nan), code=np.uint32(0))] * self._words

    def read(self, source: Pointers, where: Bool) -> Sequence[Choice]:
        return [Choice(word, word, np.uint32(0)) for word in self._load(source, where)]

    def placed(self, partial: Sequence[Choice], axis: int, position: Int) -> Sequence[Choice]:
        code = _code(self.gather, axis, position, 8 * self.dtype.itemsize)
        return [choice._replace(code=_union(choice.code, code)) for choice in partial]

    def join(self, first: Sequence[Choice], second: Sequence[Choice], where: Bool = True) -> Sequence[Choice]:
        return instructions.choose(first, second, where, self.dtype, compares_bfloat16=self.compares_bfloat16)

    def store(self, target: Pointers, partial: Sequence[Choice], where: Bool) -> None:
        """A third pointer is for `Choice.held`, which whatever joins the stored partials will need."""
        maxima, codes, *held = target.each
        self._store(maxima, [choice.maximum for choice in partial], where)
        words: Sequence[Bits] = [choice.code for choice in partial]
        bits = 8 * self.dtype.itemsize
        while bits > 8 * codes.dtype.itemsize and self.vector > 1:
            words = instructions.narrow(words, bits)
            bits //= 2
        self._store(codes, words, where)
        for pointer in held:
            self._store(pointer, [choice.held for choice in partial], where)


class _Offer(NamedTuple):
    """A window's cotangents, and the codes of the inputs that they are for."""

    values: Sequence[jax.Array]
    codes: Sequence[Bits]


class _Routed(NamedTuple):
    sums: Sequence[Float] | None  # None stands for zeros.
    offers: tuple[_Offer, ...]  # still to be compared with the target's code


class Route(Reducer[_Routed]):
    """The gradient of maxima: an input adds the cotangents of the windows that saved its code."""

    def empty(self) -> _Routed:
        return _Routed([jnp.float32(0)] * self.vector, ())

    def read(self, source: Pointers, where: Bool) -> _Routed:
        values, codes = source.each
        offer = _Offer(simt.load(values, self.vector, where), simt.load_words(codes, self.vector, where))
        return _Routed(None, (offer,))

    def join(self, first: _Routed, second: _Routed, where: Bool = True) -> _Routed:
        offers = first.offers + second.offers
        if first.sums is None:
            return _Routed(second.sums, offers)
        return _Routed(first.sums if second.sums is None else list(map(lax.add, first.sums, second.sums)), offers)

    def settled(self, partial: _Routed, target: ByAxis[Int]) -> _Routed:
        sums = [jnp.float32(0)] * self.vector if partial.sums is None else partial.sums
        if partial.offers:
            bits = 8 * self.gather.code_dtype.itemsize
            wanted = functools.reduce(_union, (_code(self.gather, *place, bits) for place in enumerate(target)))
            for offer in partial.offers:
                sums = instructions.add_matching(sums, offer.values, offer.codes, wanted, bits)
        return _Routed(sums, ())

    def store(self, target: Pointers, partial: _Routed, where: Bool) -> None:
        assert partial.sums is not None
        simt.store(target.each[0], partial.sums, where)


def reducer_for(gather: Gather, dtype: np.dtype, vector: int, *, compares_bfloat16: bool) -> Reducer:
    kinds: dict[Reduction, type[Reducer]] = {Reduction.MAXIMUM: Maximum, Reduction.ARGMAX: Argmax}
    kind = Route if gather.routes else kinds.get(gather.reduction, Sum)
    return kind(gather, dtype, vector, compares_bfloat16)
