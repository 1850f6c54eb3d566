"""The causal convolution and its gradients in float64 NumPy, one step at a time, and calls to compare with it."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import numpy as np

import pallas_ops
from pallas_ops._core.trees import PyTree
from tests.support.accuracy import BOUNDS, EXACT_FLOAT32, assert_close
from tests.support.data import normal


class Arrays(NamedTuple):
    data: PyTree  # x and the initial carry
    weights: PyTree  # the kernel and the bias
    constants: PyTree  # the segment ids (integers) or the resets (bools), and the lengths
    cotangents: PyTree  # of the carry and the outputs


def bound(dtype):
    return EXACT_FLOAT32 if dtype == np.float32 else BOUNDS[np.dtype(dtype).name]


def _starts_a_segment(marks, row, t):
    if marks is None:
        return False
    return marks[row, t] if marks.dtype == bool else t > 0 and marks[row, t] != marks[row, t - 1]


def expected(data, weights, masks, cotangents, *, silu):
    """Returns `(carry, outputs)`, and the gradients of `data` and of `weights`."""
    (x, initial), (kernel, bias), (d_carry, d_outputs) = jax.tree.map(np.float64, (data, weights, cotangents))
    marks, lengths = masks
    batch, steps, channels = x.shape
    history = len(kernel) - 1
    inputs = np.concatenate([np.zeros((batch, history, channels)) if initial is None else initial, x], 1)
    carry, outputs, d_inputs, d_kernel = map(np.zeros_like, (d_carry, x, inputs, kernel))
    d_bias = np.zeros(channels)
    for row in range(batch):
        length = steps if lengths is None else min(max(lengths[row], 0), steps)
        oldest = 0  # of `inputs` in the segment
        for t in range(length):
            if _starts_a_segment(marks, row, t):
                oldest = t + history
            seen = slice(max(t, oldest), t + history + 1)
            taps = slice(seen.start - t, None)
            z = (kernel[taps] * inputs[row, seen]).sum(0) + (0 if bias is None else bias)
            gate = np.exp(-np.logaddexp(0, -z)) if silu else 1
            outputs[row, t] = z * gate
            d_z = d_outputs[row, t] * (gate + z * gate * (1 - gate) if silu else 1)
            d_inputs[row, seen] += d_z * kernel[taps]
            d_kernel[taps] += d_z * inputs[row, seen]
            d_bias += d_z
        kept = slice(max(length, oldest), length + history)
        carry[row, kept.start - length :] = inputs[row, kept]
        d_inputs[row, kept] += d_carry[row, kept.start - length :]
    d_data = d_inputs[:, history:], None if initial is None else d_inputs[:, :history]
    return (carry, outputs), (d_data, (d_kernel, None if bias is None else d_bias))


@dataclasses.dataclass(frozen=True)
class Layer:
    shape: tuple[int, int, int]
    taps: int = 4
    dtype: str = "float32"
    silu: bool = True
    bias: bool = True
    carry: bool = True
    segment: int = 3  # the mean length of one, or 0 for no segments
    lengths: bool = True
    x_dtype: str | None = None  # of `x` and the carry, if they are narrower than the weights
    resets: bool = False  # whether they mark the segments, and not ids

    def arrays(self, seed=0):
        batch, steps, channels = self.shape
        rng = np.random.default_rng(seed)
        narrow = self.x_dtype or self.dtype
        carry_shape = batch, self.taps - 1, channels

        def draw(shape, dtype=self.dtype, scale=1.0):
            return normal(shape, dtype, rng.integers(2**31), scale)

        data = draw(self.shape, narrow), draw(carry_shape, narrow) if self.carry else None
        weights = draw((self.taps, channels), scale=self.taps**-0.5), draw(channels) if self.bias else None
        marks = None
        if self.segment:
            starts = rng.random((batch, steps)) * self.segment < 1
            marks = starts if self.resets else np.cumsum(starts, 1, np.int32) % 2
        lengths = np.int32([steps, *rng.integers(steps + 1, size=batch)][:batch]) if self.lengths else None
        cotangents = draw(carry_shape, narrow if self.carry else self.dtype), draw(self.shape)
        return Arrays(data, weights, (marks, lengths), cotangents)

    def types(self):
        """Of `arrays`, which may be too large to draw."""
        batch, steps, channels = self.shape
        small = dataclasses.replace(self, shape=(11, 12, 13)).arrays()
        sizes = {11: batch, 12: steps, 13: channels}
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct([sizes.get(n, n) for n in a.shape], a.dtype), small)

    def function(self, data, weights, masks, implementation=None):
        options = {
            "initial_carry": data[1],
            "resets" if self.resets else "segment_ids": masks[0],
            "seq_lengths": masks[1],
        }
        activation = "silu" if self.silu else None
        return pallas_ops.causal_conv1d(
            data[0], *weights, activation=activation, **options, implementation=implementation
        )

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def passes(self, arrays, implementation="mosaic"):
        results, pull_back = jax.vjp(lambda *args: self.function(*args, arrays.constants, implementation), *arrays[:2])
        return results, pull_back(arrays.cotangents)

    def assert_close(self, got, want):
        for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
            assert_close(a, b, bound(a.dtype))

    def check(self, arrays=None, implementation="mosaic"):
        arrays = arrays or self.arrays()
        self.assert_close(self.passes(arrays, implementation), expected(*arrays, silu=self.silu))
