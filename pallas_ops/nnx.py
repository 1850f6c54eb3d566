"""Recurrent layers and an optimizer for Flax NNX."""

from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
from flax import nnx
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from pallas_ops._core import checks
from pallas_ops._core.options import Implementation, check_implementation
from pallas_ops._core.trees import PyTree
from pallas_ops._layers import flax_rnn, initializers, stack, stepping
from pallas_ops._rnn.cell import Cell
from pallas_ops._rnn.gru import Gru
from pallas_ops._rnn.lstm import Lstm

__all__ = ["GRU", "LSTM", "RNN", "Optimizer"]


class _Direction(nnx.Module):
    """The weights of one layer and direction."""

    def __init__(self, shapes: stack.Shapes, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        for name, shape in shapes.items():
            param = None if shape is None else nnx.Param(initializers.FLAX[name](rngs.params(), shape, dtype))
            setattr(self, name, nnx.data(param))

    def weights(self) -> dict[str, jax.Array | None]:
        """The weight arguments of `gru` or `lstm`."""
        params = {name: getattr(self, name) for name in initializers.FLAX}
        return {name: None if param is None else param[...] for name, param in params.items()}


class _Layer[Carry, CarryLike](nnx.Module):
    """All of `GRU` and `LSTM` but the cell."""

    _cell: ClassVar[Cell]

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        *,
        num_layers: int = 1,
        bidirectional: bool = False,
        dropout_rate: float = 0.0,
        use_bias: bool = True,
        time_major: bool = False,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: PrecisionLike = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        self._stack = stack.Stack(
            cell=self._cell,
            in_features=in_features,
            hidden_features=hidden_features,
            num_layers=num_layers,
            bidirectional=bidirectional,
            dropout_rate=dropout_rate,
            use_bias=use_bias,
            time_major=time_major,
            dtype=dtype,
            param_dtype=param_dtype,
            precision=precision,
            implementation=implementation,
        )
        self.in_features = in_features
        self.hidden_features = hidden_features
        self.num_layers = num_layers
        self.bidirectional = bidirectional
        shapes = [self._stack.shapes(layer) for layer in range(num_layers)]
        self.forward = nnx.List([_Direction(own, param_dtype, rngs) for own in shapes])
        self.backward = nnx.List([_Direction(own, param_dtype, rngs) for own in shapes if bidirectional])
        self.dropout = nnx.Dropout(float(dropout_rate), rngs=rngs if self._stack.drops else None)

    def __call__(
        self,
        x: ArrayLike,
        *,
        initial_carry: CarryLike | None = None,
        seq_lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> tuple[Carry, jax.Array]:
        """Runs the layers.

        Args:
          x: `[..., T, in_features]`.
          initial_carry: Shaped as the returned carry; zeros by default.
          seq_lengths: `[...]` integers. Past its length a row outputs zeros and holds its state.
          resets: `[..., T]`, non-zero at the first step of each segment. No state crosses, in either direction.
          deterministic: Turns dropout off or on for this call.
          rngs: Replaces the layer's own dropout stream for this call.

        Returns:
          The carry `[num_layers * directions, ..., H]` and the last layer's outputs `[..., T, directions * H]`.
        """

        def dropout(x: jax.Array, _layer: int) -> jax.Array:
            return self.dropout(x, deterministic=deterministic, rngs=rngs)

        forward = [direction.weights() for direction in self.forward]
        backward = [direction.weights() for direction in self.backward]
        return self._stack(forward, backward, dropout, x, initial_carry, seq_lengths, resets)


class GRU(_Layer[jax.Array, ArrayLike]):
    """Stacked and optionally bidirectional GRU layers over whole sequences.

    Layer `i` holds `kernel`, `recurrent_kernel`, `bias` and `recurrent_bias` in `forward[i]` and `backward[i]`.

    Args:
      in_features: The size of the last axis of `x`.
      hidden_features: H, the size of each direction's state.
      num_layers: How many layers are stacked.
      bidirectional: Whether each layer also runs backward. The directions' outputs are concatenated.
      dropout_rate: Of the input of each layer but the first. `eval()` and `train()` switch it.
      use_bias: Whether there are biases.
      time_major: Whether time is the first axis of `x`, `resets` and the outputs.
      dtype: What `x` and the weights are cast to. By default they are promoted.
      param_dtype: The dtype in which the weights are stored.
      precision: As in `pallas_ops.gru`.
      implementation: As in `pallas_ops.gru`.
      rngs: For the `params` and `dropout` streams.
    """

    _cell = Gru()


class LSTM(_Layer[stack.Pair, tuple[ArrayLike, ArrayLike]]):
    """As `GRU`, with its arguments and paths. The carry is `(c, h)`, each `[num_layers * directions, ..., H]`."""

    _cell = Lstm()


class _Resetting(nnx.Module):
    """A cell whose carry is `Counted`."""

    def __init__(self, cell: nnx.RNNCellBase, resets: flax_rnn.Resets) -> None:
        self.cell = cell
        self.resets = resets
        self.num_feature_axes = cell.num_feature_axes

    def __call__(self, carry: flax_rnn.Counted, x: jax.Array) -> tuple[flax_rnn.Counted, PyTree]:
        return self.resets.step(self.cell, carry, x)


class RNN(nnx.RNN):
    """`flax.nnx.RNN`, with its arguments, results, initial weights and parameter paths.

    It is Flax's own call under `pallas_ops.accelerate`, so it takes any cell, and its loop runs on the kernels where
    they gain. A length of 0 keeps the initial carry.

    Args:
      cell: As in Flax.
      implementation: As in `pallas_ops.scan`.
      **options: Flax's keywords.
    """

    def __init__(self, cell: nnx.RNNCellBase, *, implementation: Implementation = None, **options: Any) -> None:
        check_implementation(implementation)
        super().__init__(cell, **options)
        self.implementation = implementation

    def __call__(
        self,
        inputs: jax.Array,
        *,
        initial_carry: PyTree = None,
        seq_lengths: jax.Array | None = None,
        resets: ArrayLike | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
    ) -> PyTree:
        """Flax's call, and `resets` as in `pallas_ops.gru`: where non-zero, the carry is zeroed before that step."""
        settings = flax_rnn.Settings.of(
            self, return_carry=return_carry, time_major=time_major, reverse=reverse, keep_order=keep_order
        )
        call = flax_rnn.Call(checks.as_array("inputs", inputs), self.cell.num_feature_axes, settings)
        rngs = self.rngs if rngs is None else rngs
        stream = rngs.carry.fork() if isinstance(rngs, nnx.Rngs) else rngs  # so that the keys are the ones Flax draws
        if initial_carry is None:
            initial_carry = self.cell.initialize_carry(call.step_shape, stream)

        def flax_call(x: jax.Array, carry: PyTree, lengths: jax.Array | None, resets: flax_rnn.Resets | None) -> PyTree:
            rnn: nnx.RNN = self
            if resets is not None:
                cell = cast(nnx.RNNCellBase, _Resetting(self.cell, resets))
                rnn = nnx.RNN(
                    cell, unroll=self.unroll, state_axes=self.state_axes, broadcast_rngs=self.broadcast_rngs, rngs=False
                )
            return nnx.RNN.__call__(rnn, x, initial_carry=carry, seq_lengths=lengths, **settings._asdict())

        return call.run(flax_call, initial_carry, seq_lengths, resets, self.implementation)


class Optimizer(nnx.Optimizer):
    """`flax.nnx.Optimizer`, calling `tx.step` where `tx` has one. Its state is the same."""

    def update(self, model: PyTree, grads: PyTree, /, **kwargs: PyTree) -> PyTree:
        """Updates `model` and the state. Returns None after `tx.step`, which makes no updates; otherwise Flax's."""
        step = stepping.fused_step("Optimizer.update", self.tx)
        if step is None:
            return super().update(model, grads, **kwargs)
        params = nnx.as_pure(nnx.state(model, self.wrt, graph=self.graph))
        grads = nnx.as_pure(nnx.state(grads, self.wrt, graph=self.graph))
        params, state = step(grads, nnx.as_pure(self.opt_state), params, **nnx.as_pure(kwargs))
        nnx.update(model, params)
        nnx.update(self.opt_state, nnx.state(state, graph=self.graph))
        self.step[...] += 1
        return None
