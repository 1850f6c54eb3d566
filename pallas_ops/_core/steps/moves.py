"""JAX's primitives that move or reduce elements, in terms of a program's five operations of that sort.

| Operation | Its `detail` |
|---|---|
| "broadcast" | For each axis of the operand, its axis in the result. They may be in any order, as in a transpose. |
| "reshape" | None |
| "slice" | The axis and the start. The result's shape has the length. |
| "concatenate" | The axis |
| "reduce" | The instruction that combines two elements, and the axes |

The rules here have the primitives' names and parameters.
"""

import itertools
import math
from collections.abc import Callable, Sequence

from pallas_ops._core.steps.program import Value
from pallas_ops._core.trees import Shape

MOVES = "broadcast", "reshape", "slice", "concatenate", "reduce"
_MOST_PIECES = 64  # of an axis that is rearranged one position at a time


class Unsupported(Exception):
    """The kernels lack something. The message says what, as a noun."""


def _with_length(shape: Shape, axis: int, length: int) -> Shape:
    return *shape[:axis], length, *shape[axis + 1 :]


def broadcast_in_dim(x: Value, shape: Shape, broadcast_dimensions: Sequence[int]) -> Value:
    axes = tuple(map(int, broadcast_dimensions))
    operation = x.operation
    if x.shape == tuple(shape) and axes == tuple(range(len(shape))):
        return x
    if operation.name == "broadcast":
        assert isinstance(operation.detail, tuple)
        return broadcast_in_dim(x.operands[0], shape, [axes[axis] for axis in operation.detail])
    is_outer_product = operation.name == "mul" and all(y.operation.name == "broadcast" for y in x.operands)
    if is_outer_product and list(axes) != sorted(axes):  # Its transpose is another, and then no element has to move.
        left, right = (broadcast_in_dim(y, shape, axes) for y in x.operands)
        return left * right
    return x.builder.add("broadcast", [x], x.kind, shape, axes)


def full(value: Value, shape: Shape) -> Value:
    """From a scalar, or from an array of the same rank."""
    return broadcast_in_dim(value, shape, range(len(value.shape)))


def transpose(x: Value, permutation: Sequence[int]) -> Value:
    shape = tuple(x.shape[axis] for axis in permutation)
    return broadcast_in_dim(x, shape, [permutation.index(axis) for axis in range(len(shape))])


def reshape(x: Value, new_sizes: Shape, dimensions: Sequence[int] | None = None) -> Value:
    x = x if dimensions is None else transpose(x, dimensions)
    return x if x.shape == tuple(new_sizes) else x.builder.add("reshape", [x], x.kind, new_sizes)


def squeeze(x: Value, dimensions: Sequence[int]) -> Value:
    return reshape(x, tuple(size for axis, size in enumerate(x.shape) if axis not in dimensions))


def concatenate(*pieces: Value, dimension: int) -> Value:
    first, *others = [x for x in pieces if x.shape[dimension]] or pieces[:1]
    if not others:
        return first
    shape = _with_length(first.shape, dimension, sum(x.shape[dimension] for x in pieces))
    return first.builder.add("concatenate", [first, *others], first.kind, shape, int(dimension))


def _positions(x: Value, axis: int, positions: range) -> Value:
    if positions == range(x.shape[axis]):
        return x
    if positions.step == 1 or len(positions) <= 1:
        shape = _with_length(x.shape, axis, len(positions))
        return x.builder.add("slice", [x], x.kind, shape, (int(axis), int(positions.start)))
    _check_pieces(len(positions))
    return concatenate(*(_positions(x, axis, range(n, n + 1)) for n in positions), dimension=axis)


def _check_pieces(count: int) -> None:
    if count > _MOST_PIECES:
        raise Unsupported(f"a stride or a reversal along an axis of over {_MOST_PIECES}")


def slice_(
    x: Value, start_indices: Sequence[int], limit_indices: Sequence[int], strides: Sequence[int] | None
) -> Value:
    for axis, bounds in enumerate(zip(start_indices, limit_indices, strides or [1] * len(x.shape), strict=True)):
        x = _positions(x, axis, range(*bounds))
    return x


def rev(x: Value, dimensions: Sequence[int]) -> Value:
    for axis in dimensions:
        x = _positions(x, axis, range(x.shape[axis])[::-1])
    return x


def split(x: Value, sizes: Sequence[int], axis: int) -> list[Value]:
    edges = itertools.accumulate(sizes, initial=0)
    return [_positions(x, axis, range(start, stop)) for start, stop in itertools.pairwise(edges)]


def unstack(x: Value, axis: int) -> list[Value]:
    _check_pieces(x.shape[axis])
    return [squeeze(piece, [axis]) for piece in split(x, [1] * x.shape[axis], axis)]


def stack(*pieces: Value, axis: int) -> Value:
    return concatenate(*(reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in pieces), dimension=axis)


def pad(x: Value, value: Value, padding_config: Sequence[tuple[int, int, int]]) -> Value:
    for axis, (low, high, interior) in enumerate(padding_config):
        x = _padded(x, value, axis, low, high, interior)
    return x


def _padded(x: Value, value: Value, axis: int, low: int, high: int, interior: int) -> Value:
    def filler(length: int) -> Value:
        return full(value, _with_length(x.shape, axis, max(0, length)))

    if interior:
        _check_pieces(x.shape[axis])
        spaced = [each for piece in split(x, [1] * x.shape[axis], axis) for each in (piece, filler(interior))]
        x = concatenate(*spaced[:-1], dimension=axis)
    x = concatenate(filler(low), x, filler(high), dimension=axis)
    return _positions(x, axis, range(max(0, -low), x.shape[axis] + min(0, high)))  # Negative padding crops.


def reduce(instruction: str, x: Value, axes: Sequence[int]) -> Value:
    shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    return x.builder.add("reduce", [x], x.kind, shape, (instruction, tuple(map(int, axes)))) if axes else x


def cumsum(x: Value, axis: int, reverse: bool) -> Value:
    """By shifts of 1, 2, 4 and so on."""
    for shift in (2**n for n in range(max(x.shape[axis] - 1, 0).bit_length())):
        low = -shift if reverse else shift
        x += _padded(x, x.like(0), axis, low, -low, 0)
    return x


type DotAxes = tuple[tuple[Sequence[int], Sequence[int]], tuple[Sequence[int], Sequence[int]]]


def dot_general(lhs: Value, rhs: Value, dimension_numbers: DotAxes) -> Value:
    """Every product, and then their sums. The products keep the order of the larger operand's axes."""
    (lhs_summed, rhs_summed), (lhs_batch, rhs_batch) = dimension_numbers
    # An axis goes by its number in `lhs`, or else by its number in `rhs` after those.
    partners = dict(zip([*rhs_summed, *rhs_batch], [*lhs_summed, *lhs_batch], strict=True))
    of_lhs = list(range(len(lhs.shape)))
    of_rhs = [partners.get(axis, len(of_lhs) + axis) for axis in range(len(rhs.shape))]
    sizes = dict(zip([*of_lhs, *of_rhs], [*lhs.shape, *rhs.shape], strict=True))
    larger, smaller = (of_lhs, of_rhs) if math.prod(lhs.shape) >= math.prod(rhs.shape) else (of_rhs, of_lhs)
    order = list(dict.fromkeys([*larger, *smaller]))
    shape = tuple(sizes[axis] for axis in order)

    left = broadcast_in_dim(lhs, shape, [order.index(axis) for axis in of_lhs])
    right = broadcast_in_dim(rhs, shape, [order.index(axis) for axis in of_rhs])
    sums = reduce("add", left * right, [order.index(axis) for axis in lhs_summed])
    left_over = [axis for axis in order if axis not in lhs_summed]
    wanted = dict.fromkeys(axis for axis in (*lhs_batch, *of_lhs, *of_rhs) if axis not in lhs_summed)
    return transpose(sums, [left_over.index(axis) for axis in wanted])


def updated(x: Value, update: Value, starts: Sequence[int], combine: Callable[[Value, Value], Value]) -> Value:
    """`x`, with `combine(old, update)` in the window that begins at `starts`."""
    edges = [
        (start, size - start - length, 0) for start, size, length in zip(starts, x.shape, update.shape, strict=True)
    ]
    is_inside = pad(full(x.builder.constant(True, "pred"), update.shape), x.builder.constant(False, "pred"), edges)
    return is_inside.select(combine(x, pad(update, x.like(0), edges)), x)


# Those that work on each part of a complex number alike, with the parameters that they take.
LINEAR: dict[str, tuple[Callable[..., Value | list[Value]], tuple[str, ...]]] = {
    "broadcast_in_dim": (broadcast_in_dim, ("shape", "broadcast_dimensions")),
    "transpose": (transpose, ("permutation",)),
    "reshape": (reshape, ("new_sizes", "dimensions")),
    "squeeze": (squeeze, ("dimensions",)),
    "concatenate": (concatenate, ("dimension",)),
    "slice": (slice_, ("start_indices", "limit_indices", "strides")),
    "rev": (rev, ("dimensions",)),
    "split": (split, ("sizes", "axis")),
    "unstack": (unstack, ("axis",)),
    "stack": (stack, ("axis",)),
    "pad": (pad, ("padding_config",)),
    "cumsum": (cumsum, ("axis", "reverse")),
    "reduce_sum": (lambda x, axes: reduce("add", x, axes), ("axes",)),
}
REDUCTIONS = {"reduce_max": "max", "reduce_min": "min", "reduce_prod": "mul", "reduce_and": "and", "reduce_or": "or"}
