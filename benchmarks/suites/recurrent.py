"""The GRU and the LSTM, forward and backward with every gradient, beside `lax.scan` and cuDNN."""

import dataclasses
import re
from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

import pallas_ops
from benchmarks import compiling, timing
from benchmarks.case import Case, Prepared, workloads
from benchmarks.contest import DTYPES, Contest, Entry, Function, Program, with_gradients
from benchmarks.rows import OURS, Row
from benchmarks.suites._recurrent import Sizes, exact, ours, scan
from benchmarks.values import Inputs, Normal
from pallas_ops._core.trees import PyTree

if TYPE_CHECKING:
    from flax import linen

SIZES = {name: Sizes(**sizes) for name, sizes in workloads("gru").items()}
SCAN, UNROLLED, ONE_DIRECTION = "lax.scan", "unrolled lax.scan", "one direction"
_UNROLL = 8
_SEEDS = 16


@dataclasses.dataclass(frozen=True)
class Layer(Contest):
    """Beside the unrolled scan."""

    cell: str
    sizes: Sizes

    def describe(self) -> str:
        return str(self.sizes)

    def entries(self) -> list[Entry]:
        inputs = Inputs(*self.sizes.arguments(self.cell, self.dtype))
        return [
            Entry(OURS, with_gradients(ours), inputs, expected=[Entry("exact", with_gradients(exact), inputs)]),
            Entry(UNROLLED, with_gradients(partial(scan, unroll=_UNROLL)), inputs),
        ]


class TypicalLayer(Layer):
    """Also beside cuDNN and, for the GRU, the plain scan, with the peak memory of each in JAX."""

    def entries(self) -> list[Entry]:
        own, unrolled = super().entries()
        own = dataclasses.replace(own, copies=self.sizes.copies())
        plain = Entry(SCAN, with_gradients(scan), own.inputs)
        return [own, plain, unrolled] if self.cell == "gru" else [own, unrolled]

    def weigh(self, entry: Entry, program: Program) -> dict[str, float]:
        single = program.compiled if program.copies == 1 else Program(entry, 1).compiled
        peak = compiling.memory_bytes(single, "output", "temp")
        if entry.contender != OURS:
            return {"peak_bytes": peak}
        # XLA reserves this part of the scratch memory for cuBLAS, and it does not grow with the data.
        workspaces = re.findall(r"s8\[(\d+)\]\S*\) custom-call", single.as_text() or "")
        return {"peak_bytes": peak, "workspace_bytes": max(map(int, workspaces), default=0)}

    def measure_torch(self, row: Row) -> None:
        dtypes = ["float32"] if self.dtype == "float32" else ["bfloat16", "float16"]
        row.record("cuDNN", us=min(map(self._cudnn_us, dtypes)))

    def _cudnn_us(self, dtype: str) -> float:
        import torch

        batch, time, features, hidden = dataclasses.astuple(self.sizes)
        x = timing.torch_normal((time, batch, features), dtype).requires_grad_()
        layer = getattr(torch.nn, self.cell.upper())(features, hidden, device=x.device, dtype=x.dtype)
        states = 2 if self.cell == "lstm" else 1
        start = [timing.torch_normal((1, batch, hidden), dtype).requires_grad_() for _ in range(states)]
        cotangents = [timing.torch_normal((steps, batch, hidden), dtype) for steps in (time, *[1] * states)]

        def run() -> None:
            outputs, carry = layer(x, tuple(start) if self.cell == "lstm" else start[0])
            results = [outputs, *carry] if self.cell == "lstm" else [outputs, carry]
            torch.autograd.grad(results, [x, *start, *layer.parameters()], cotangents)

        return timing.torch_us([run])


def _masked(*args: jax.Array) -> PyTree:
    """Lengths that are all nearly T, so that no work is saved, a reset in every 50 steps, and `reverse`."""
    rng = np.random.default_rng(0)
    time, batch, _ = args[0].shape
    masks = rng.integers(time - 2, time + 1, batch, np.int32), rng.random((time, batch)) < 0.02
    lengths, resets = jax.lax.optimization_barrier(tuple(map(jnp.asarray, masks)))  # not for XLA to fold
    return ours(*args, seq_lengths=lengths, resets=resets, reverse=True)


def _checked_on_xla(function: Function, inputs: Inputs, copies: int = 1) -> Entry:
    """Ours, which must give what it does with `implementation="xla"`."""

    def on_xla(*args: PyTree) -> PyTree:
        with pallas_ops.options(implementation="xla"):
            return function(*args)

    return Entry(OURS, function, inputs, copies, expected=[Entry("xla", on_xla, inputs)])


class Option(Layer):
    """What the variant costs: masks, a layout, many seeds under `vmap`, or a single step."""

    rounds = 7  # The two sides are a few percent apart, as is one timing from the next.

    def entries(self) -> list[Entry]:
        arguments = self.sizes.arguments(self.cell, self.dtype)
        if self.variant == "one forward step":
            inputs = Inputs(*arguments[0])
            return [_checked_on_xla(ours, inputs, copies=16), Entry(SCAN, scan, inputs, copies=16)]
        if self.variant == f"{_SEEDS} seeds":
            inputs = Inputs(*jax.tree.map(lambda x: dataclasses.replace(x, shape=(_SEEDS, *x.shape)), arguments))
            peer = Entry(UNROLLED, jax.vmap(with_gradients(partial(scan, unroll=_UNROLL))), inputs, copies=3)
            return [_checked_on_xla(jax.vmap(with_gradients(ours)), inputs, peer.copies), peer]
        plain = Entry("the plain layer", with_gradients(ours), Inputs(*arguments), self.sizes.copies())
        time_major = self.variant != "batch-major"
        layer = _masked if self.variant == "masks" else partial(ours, time_major=time_major)
        inputs = Inputs(*self.sizes.arguments(self.cell, self.dtype, time_major))
        return [_checked_on_xla(with_gradients(layer), inputs, plain.copies), plain]


class Bidirectional(Layer):
    """A linen layer on ragged sequences. A GRU is beside one direction, and an LSTM beside Flax and JAX's cuDNN."""

    def _entry(self, contender: str, apply: Function, weights: PyTree, directions: int = 2) -> Entry:
        """`apply(weights, x, lengths)` gives the outputs, and `weights` are its weights' types."""
        batch, time, features, hidden = dataclasses.astuple(self.sizes)

        def passes(weights: PyTree, x: jax.Array, cotangent: jax.Array, lengths: jax.Array) -> PyTree:
            return with_gradients(lambda weights, x: apply(weights, x, lengths))((weights, x), cotangent)

        inputs = Inputs(
            jax.tree.map(lambda weight: Normal(weight.shape, weight.dtype, features**-0.5), weights),
            Normal((batch, time, features), self.dtype),
            Normal((batch, time, directions * hidden), self.dtype),
            np.random.default_rng(0).integers(time // 2, time + 1, batch, np.int32),
        )
        return Entry(contender, passes, inputs)

    def _module(self, contender: str, module: "linen.Module", directions: int = 2) -> Entry:
        def apply(weights: PyTree, x: jax.Array, lengths: jax.Array) -> PyTree:
            results = module.apply(weights, x, seq_lengths=lengths)
            return results[1] if isinstance(results, tuple) else results  # Ours gives the carry first.

        x = jax.ShapeDtypeStruct((self.sizes.batch, self.sizes.time, self.sizes.input), self.dtype)
        return self._entry(contender, apply, jax.eval_shape(module.init, jax.random.key(0), x), directions)

    def _cudnn(self) -> Entry:
        from jax.experimental import rnn

        batch, _, features, hidden = dataclasses.astuple(self.sizes)

        def apply(weights: jax.Array, x: jax.Array, lengths: jax.Array) -> jax.Array:
            start = jnp.zeros((2, batch, hidden), self.dtype)
            return rnn.lstm(x, start, start, weights, lengths, features, hidden, 1, 0.0, True)[0]

        weights = jax.ShapeDtypeStruct((rnn.get_num_params_in_lstm(features, hidden, 1, True),), self.dtype)
        return self._entry("jax.experimental.rnn", apply, weights)

    def entries(self) -> list[Entry]:
        from flax import linen

        layer = partial(getattr(pallas_ops.linen, self.cell.upper()), self.sizes.hidden, param_dtype=self.dtype)
        both = self._module(OURS, layer(bidirectional=True))
        own = _checked_on_xla(both.function, both.inputs)
        if self.cell == "gru":
            return [own, self._module(ONE_DIRECTION, layer(), directions=1)]
        forward, backward = (linen.RNN(linen.OptimizedLSTMCell(self.sizes.hidden)) for _ in range(2))
        flax = self._module("Flax", linen.Bidirectional(forward, backward))
        return [own, flax, self._cudnn()] if jax.default_backend() == "gpu" else [own, flax]

    def summarise(self, row: Row) -> None:
        row.find_speedup()
        if row.speedup and row.fastest_peers == [ONE_DIRECTION]:
            row.speedup *= 2  # The same work takes two such layers.


@dataclasses.dataclass(frozen=True)
class Compilation(Case):
    """The time to compile a layer with its gradients, XLA's autotuning of the matrix products included."""

    cell: str
    sizes: Sizes

    def prepare(self) -> Prepared:
        compiling.import_pallas()
        types = Inputs(*self.sizes.arguments(self.cell, self.dtype)).types

        def measure() -> Row:
            row = self.row()
            row.record(OURS, **compiling.timed(jax.jit(with_gradients(ours)), *types)[1])
            return row

        return Prepared(measure)


def _typical(cell: str) -> list[Case]:
    headline = f"`{cell}`, typical layers"
    return [
        TypicalLayer(name, dtype, cell, sizes, variant=cell, headline=headline)
        for name, sizes in SIZES.items()
        for dtype in DTYPES
    ]


def _sweep(cell: str, widths: tuple[int, ...]) -> list[Case]:
    def point(batch: int, hidden: int) -> Case:
        # Enough steps that one call outlasts its dispatch, and few enough that the largest fits in memory.
        sizes = Sizes(batch, max(32, 1024 // max(1, batch * hidden // 2**15)), hidden, hidden)
        headline = f"`{cell}`, batches of 1 to 4,096"
        return Layer(f"b{batch}-h{hidden}", "bfloat16", cell, sizes, variant=cell, headline=headline)

    return [point(batch, hidden) for hidden in widths for batch in (1, 32, 512, 4096)]


def _option(name: str, dtype: str, variant: str, **changes: int) -> Case:
    return Option(name, dtype, "gru", dataclasses.replace(SIZES[name], **changes), variant=variant)


def _compilations(cell: str, *names: str) -> list[Case]:
    """In float32, which has the longer kernels. The names give a width from each range that has its own plan."""
    return [Compilation(name, "float32", cell, SIZES[name], variant=f"{cell} compile", alone=True) for name in names]


TABLES = {
    "gru": _typical("gru"),
    "gru_sweep": _sweep("gru", (8, 96, 257, 320, 384, 640, 1000, 1024)),
    "gru_options": [
        _option("rl-h128", "bfloat16", "masks"),
        _option("series-h256", "bfloat16", "masks"),
        _option("rl-h128", "bfloat16", "batch-major"),
        _option("rl-h128", "float32", f"{_SEEDS} seeds", batch=32),
        _option("rl-h128", "float32", "one forward step", time=1),
    ],
    "lstm": _typical("lstm"),
    "lstm_sweep": _sweep("lstm", (96, 320, 640, 1000)),
    "bidirectional": [
        Bidirectional("bidirectional", "bfloat16", "gru", Sizes(32, 512, 256, 256), variant="gru"),
        Bidirectional("bidirectional", "float32", "lstm", Sizes(32, 500, 512, 256), variant="lstm"),
    ],
    "recurrent_compile": [
        *_compilations("gru", "rl-h128", "odd-h200", "speech-h512", "max-h1024"),
        *_compilations("lstm", "rl-h128", "max-h1024"),
    ],
}
