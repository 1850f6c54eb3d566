"""A small array of one thread's scalars."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Self

import jax
import numpy as np

from pallas_ops._core.trees import Shape


@jax.tree_util.register_pytree_node_class
class Registers[T]:
    """An immutable array whose shape and indices are known at trace time, so that rearranging it costs no instruction.

    An element is a scalar, or a small record of scalars. It is a pytree, so loops can carry it.

    Example:
      >>> grid = Registers.tabulate((2, 3), lambda row, column: 10 * row + column)
      >>> grid[1, 2], grid.part(0).flat, grid.transpose(1, 0).part(2).flat
      (12, [0, 1, 2], [2, 12])
    """

    def __init__(self, values: Iterable[T], shape: Shape = (-1,)) -> None:
        """`values` are in row-major order."""
        self._array = np.fromiter(values, object).reshape(shape)

    @classmethod
    def tabulate(cls, shape: Shape, function: Callable[..., T]) -> Self:
        """`function(*index)` for each index, called in row-major order."""
        return cls(itertools.starmap(function, np.ndindex(shape)), shape)

    @classmethod
    def full(cls, shape: Shape, value: T) -> Self:
        return cls.tabulate(shape, lambda *_: value)

    @classmethod
    def concatenate(cls, parts: Sequence["Registers[T]"], axis: int = 0) -> Self:
        joined = np.concatenate([part._array for part in parts], axis)
        return cls(joined.flat, joined.shape)

    @classmethod
    def stack(cls, parts: Sequence["Registers[T]"], axis: int = 0) -> Self:
        joined = np.stack([part._array for part in parts], axis)
        return cls(joined.flat, joined.shape)

    @property
    def shape(self) -> Shape:
        return self._array.shape

    @property
    def flat(self) -> list[T]:
        """The elements in row-major order."""
        return list(self._array.flat)

    def __len__(self) -> int:
        return len(self._array)

    def __getitem__(self, index: int | Shape) -> T:
        """One element."""
        return self._array.item(np.ravel_multi_index(np.index_exp[index], self.shape))

    def __iter__(self) -> Iterator["Registers[T]"]:
        """The parts along the first axis."""
        return (self.part(number) for number in range(len(self)))

    def part(self, *index: int | slice) -> "Registers[T]":
        """The array that NumPy gives for this index."""
        return self.rearranged(lambda array: array[*index, ...])

    def reshape(self, *shape: int) -> "Registers[T]":
        return Registers(self.flat, shape)

    def transpose(self, *axes: int) -> "Registers[T]":
        return self.rearranged(lambda array: array.transpose(axes))

    def rearranged(self, function: Callable[[np.ndarray], np.ndarray]) -> "Registers[T]":
        """Applies any NumPy function that only moves, drops or repeats elements."""
        moved = function(self._array)
        return Registers(moved.flat, moved.shape)

    def map[R](self, function: Callable[..., R], *others: "Registers") -> "Registers[R]":
        """`function` of each element and those of `others`, which broadcast. It is called in row-major order."""
        arrays = np.broadcast_arrays(self._array, *(other._array for other in others))
        return Registers(map(function, *(array.flat for array in arrays)), arrays[0].shape)

    def tree_flatten(self) -> tuple[list[T], Shape]:
        return self.flat, self.shape

    @classmethod
    def tree_unflatten(cls, shape: Shape, values: Iterable[T]) -> Self:
        return cls(values, shape)
