"""What both kernels do with a thread's units."""

import dataclasses
from collections.abc import Iterable, Sequence

import jax

from pallas_ops._core.simt import Pointer, Registers, Scalar
from pallas_ops._core.steps import ptx
from pallas_ops._core.steps.program import Program
from pallas_ops._rnn import arrays as engine
from pallas_ops._rnn.cell import THREAD_UNITS
from pallas_ops._rnn.kernels.fragments import Arranged, arrange
from pallas_ops._rnn.kernels.ownership import Owner
from pallas_ops._rnn.kernels.streams import Stream
from pallas_ops._rnn.masking import select
from pallas_ops._rnn.padding import pad, pad_weights
from pallas_ops._rnn.tiling import Plan
from pallas_ops._scan.cells.arrays import Weights
from pallas_ops._scan.cells.step import Step

# Some operations of a program, by their numbers, each as `[sequence, unit]`. An axis of size 1 stands for all.
type Known = dict[int, Registers[jax.Array]]


def stored_streams(plan: Plan[Step], streams: Sequence[jax.Array]) -> list[jax.Array]:
    step = plan.layer.cell
    kinds = zip(streams, step.types.streams, step.is_shared, strict=True)
    return [plan.layer.as_stored(x if is_shared else pad(x, len(values))) for x, values, is_shared in kinds]


def stored_weights(plan: Plan[Step], weights: Weights[jax.Array]) -> tuple[Arranged[jax.Array], jax.Array | None]:
    step = plan.layer.cell
    fragments = arrange(plan, pad_weights(engine.Weights(None, weights.matrix, None, None), step.gates))
    return fragments, None if weights.parameters is None else pad(weights.parameters, len(step.types.parameters))


def stream_of(owner: Owner, array: Pointer, values: Sequence[int | None], is_shared: bool) -> Stream:
    """It leaves out the values that are None."""
    if is_shared:
        return Stream.of_sequences(owner, array)
    stream = Stream.of_gates(owner, array, len(values))
    kept = [place for place, number in enumerate(values) if number is not None]
    return dataclasses.replace(stream, offsets=stream.offsets.rearranged(lambda offsets: offsets[:, kept]))


def named(numbers: Iterable[int | None], values: Registers[jax.Array]) -> Known:
    """From `[sequence, value, unit]`, which has nothing for the numbers that are None."""
    present = [number for number in numbers if number is not None]
    return {number: values.part(slice(None), place) for place, number in enumerate(present)}


def stacked(known: Known, numbers: Sequence[int]) -> Registers[jax.Array]:
    """`[sequence, value, unit]`."""
    return Registers.stack([known[number] for number in numbers], axis=1)


class Units:
    """Runs a program for each of a thread's units."""

    def __init__(self, owner: Owner, program: Program, hidden: int) -> None:
        """`hidden` is without any padding."""
        self._owner = owner
        self._program = program
        self._hidden = hidden
        self._shape = len(owner.plan.own_sequences), THREAD_UNITS
        self._parameters: Known = {}

    def load_parameters(self, array: Pointer | None, numbers: Sequence[int | None]) -> None:
        """They stay in registers."""
        if array is not None:
            values = self._owner.load_per_unit(array, len(numbers))
            self._parameters = named(numbers, values.transpose(1, 0).reshape(1, -1, THREAD_UNITS))

    def evaluate(self, known: Known, results: Iterable[int]) -> Known:
        known = self._parameters | known
        wanted = list(dict.fromkeys(results))

        def of_unit(*place: int) -> list[Scalar]:
            own = {n: x[tuple(at % size for at, size in zip(place, x.shape, strict=True))] for n, x in known.items()}
            return ptx.evaluate(self._program, own, wanted)

        values = Registers.tabulate(self._shape, of_unit)
        return {n: values.map(lambda own, place=place: own[place]) for place, n in enumerate(wanted)}

    def real(self, values: Registers[jax.Array]) -> Registers[jax.Array]:
        """`[sequence, unit]` with zeros past the last unit. A step may make NaN there, which no zero weight cancels."""
        owner = self._owner
        if self._hidden == owner.plan.padded_hidden:
            return values
        exists = Registers(owner.unit + unit < self._hidden for unit in range(THREAD_UNITS))
        return values.map(lambda value, flag: select(flag, value, value.dtype.type(0)), exists)
