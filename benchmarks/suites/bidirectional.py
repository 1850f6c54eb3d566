"""A bidirectional layer, forward and backward: beside one direction, and beside Flax and JAX's cuDNN binding."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_ops
from benchmarks import tables, timing
from benchmarks.case import Case, Row, compile_check, speedup_over
from benchmarks.suites import _gru

chart = None  # The rows have different baselines.


@dataclasses.dataclass(frozen=True)
class Both(Case):
    cell: str
    shape: tuple[int, int, int]  # of the input
    hidden: int

    def _program(self, layer: Any, width: int, *, tuned: bool = True) -> tuple[timing.Program, Any]:
        """`layer` is the weights' types, and a function of weights, inputs and lengths. Also returns a maker."""
        (weights, apply), (batch, steps, features) = layer, self.shape

        def passes(weights: Any, x: jax.Array, cotangent: jax.Array, lengths: jax.Array) -> Any:
            outputs, pull_back = jax.vjp(lambda *moving: apply(*moving, lengths), weights, x)
            return outputs, pull_back(cotangent)

        types = weights, *(jax.ShapeDtypeStruct((batch, steps, n), self.dtype) for n in (features, width))
        make = timing.random_maker(types, (jax.tree.map(lambda _: features**-0.5, weights), 1, 1))
        lengths = np.random.default_rng(0).integers(steps // 2, steps + 1, batch, np.int32)
        program = timing.Program.compile(passes, (*types, lengths), tuned=tuned)
        return program, lambda: [(*make(0), jax.device_put(lengths))]

    def _of(self, module: Any, outputs: Callable[[Any], jax.Array]) -> Any:
        weights = jax.eval_shape(module.init, jax.random.key(0), jax.ShapeDtypeStruct(self.shape, self.dtype))
        return weights, lambda weights, x, lengths: outputs(module.apply(weights, x, seq_lengths=lengths))

    def _ours(self, **options: Any) -> Any:
        module = getattr(pallas_ops.linen, self.cell.upper())(self.hidden, param_dtype=self.dtype, **options)
        return self._of(module, lambda results: results[1])

    def _cudnn(self) -> Any:
        from jax.experimental import rnn

        (batch, _, features), sizes = self.shape, (self.hidden, 1)
        start: Any = np.zeros((2, batch, self.hidden), self.dtype)
        weights = jax.ShapeDtypeStruct((rnn.get_num_params_in_lstm(features, *sizes, True),), self.dtype)
        return weights, lambda w, x, lengths: rnn.lstm(x, start, start, w, lengths, features, *sizes, 0.0, True)[0]

    def _baselines(self) -> dict[str, tuple[timing.Program, Any]]:
        from flax import linen as nn

        if self.cell == "gru":
            return {"one_us": self._program(self._ours(), self.hidden)}
        flax = nn.Bidirectional(nn.RNN(nn.OptimizedLSTMCell(self.hidden)), nn.RNN(nn.OptimizedLSTMCell(self.hidden)))
        layers = {"flax_us": self._of(flax, jnp.asarray)}
        layers |= {"cudnn_us": self._cudnn()} if jax.default_backend() == "gpu" else {}
        return {key: self._program(layer, 2 * self.hidden) for key, layer in layers.items()}

    def prepare(self) -> Callable[[], Row]:
        ours, make = self._program(self._ours(bidirectional=True), 2 * self.hidden)
        plain, _ = self._program(self._ours(bidirectional=True, implementation="xla"), 2 * self.hidden, tuned=False)
        check = compile_check(ours.result_types(), plain.result_types(), _gru.BOUNDS[self.dtype])
        programs = {"ours_us": (ours, make)} | (self._baselines() if self.times_xla else {})

        def measure() -> Row:
            error = check(ours(make()), plain(make()))
            return {"error": error} | {key: program.time_us(sets()) for key, (program, sets) in programs.items()}

        return measure

    def summarise(self, row: Row) -> Row:
        peer = min(2 * row.get("one_us", math.inf), *(row.get(key, math.inf) for key in ("flax_us", "cudnn_us")))
        return {"shape": [*self.shape, self.hidden], **speedup_over(peer, row["ours_us"])}


def cases() -> list[Case]:
    return [Both("gru", "bfloat16", "gru", (32, 512, 256), 256), Both("lstm", "float32", "lstm", (32, 500, 512), 256)]


def report(rows: list[Row]) -> str:
    columns = {
        "Cell": lambda row: row["workload"].upper(),
        "B×T×I×H": lambda row: "×".join(map(str, row["shape"])),
        "Dtype": "dtype",
        "Ours, µs": "ours_us",
        "Ours, one direction": "one_us",
        "Flax": "flax_us",
        "`jax.experimental.rnn`": "cudnn_us",
        "Speed-up": tables.speedup,
    }
    return tables.table(rows, columns)
