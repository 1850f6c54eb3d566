"""Recurrent layers and a train state for Flax linen."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.linen.module import InterceptorContext
from flax.training import train_state
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from pallas_ops._core import checks
from pallas_ops._core.options import Implementation
from pallas_ops._core.trees import PyTree
from pallas_ops._layers import flax_rnn, initializers, stack, stepping
from pallas_ops._rnn.cell import Cell
from pallas_ops._rnn.gru import Gru
from pallas_ops._rnn.lstm import Lstm

__all__ = ["GRU", "LSTM", "RNN", "TrainState"]


class _Direction(nn.Module):
    """The weights of one layer and direction."""

    @nn.compact
    def __call__(self, shapes: stack.Shapes, dtype: DTypeLike) -> stack.Weights:
        return {
            name: self.param(name, initializers.FLAX[name], shape, dtype)
            for name, shape in shapes.items()
            if shape is not None
        }


class _Layer[Carry, CarryLike](nn.Module):
    """All of `GRU` and `LSTM` but the cell."""

    _cell: ClassVar[Cell]
    hidden_features: int
    _: dataclasses.KW_ONLY
    num_layers: int = 1
    bidirectional: bool = False
    dropout_rate: float = 0.0
    use_bias: bool = True
    time_major: bool = False
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    precision: PrecisionLike = None
    implementation: Implementation = None
    deterministic: bool | None = None

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        *,
        initial_carry: CarryLike | None = None,
        seq_lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        deterministic: bool | None = None,
    ) -> tuple[Carry, jax.Array]:
        """Returns the carry `[num_layers * directions, ..., H]` and the outputs `[..., T, directions * H]`."""
        layers = stack.Stack(
            cell=self._cell,
            in_features=stack.features(x),
            hidden_features=self.hidden_features,
            num_layers=self.num_layers,
            bidirectional=self.bidirectional,
            dropout_rate=self.dropout_rate,
            use_bias=self.use_bias,
            time_major=self.time_major,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            precision=self.precision,
            implementation=self.implementation,
        )

        def weights(direction: str) -> list[stack.Weights]:
            return [
                _Direction(name=f"{direction}_{layer}")(layers.shapes(layer), self.param_dtype)
                for layer in range(self.num_layers)
            ]

        def dropout(x: jax.Array, _layer: int) -> jax.Array:
            if nn.merge_param("deterministic", self.deterministic, deterministic):
                return x
            return stack.dropped(x, self.dropout_rate, self.make_rng("dropout"))

        forward = weights("forward")
        backward = weights("backward") if self.bidirectional else []
        return layers(forward, backward, dropout, x, initial_carry, seq_lengths, resets)


class GRU(_Layer[jax.Array, ArrayLike], kw_only=True):
    """Stacked and optionally bidirectional GRU layers over whole sequences.

    Layer `i` holds `kernel`, `recurrent_kernel`, `bias` and `recurrent_bias` under `forward_i` and `backward_i`.
    The attributes are the arguments of `pallas_ops.nnx.GRU`, and `deterministic`, which turns dropout off. Where
    there is dropout, give `deterministic` either here or in the call; keys come from the `dropout` stream.
    """

    _cell = Gru()


class LSTM(_Layer[stack.Pair, tuple[ArrayLike, ArrayLike]], kw_only=True):
    """As `GRU`, with its arguments and paths. The carry is `(c, h)`, each `[num_layers * directions, ..., H]`."""

    _cell = Lstm()


def _resetting(
    resets: flax_rnn.Resets, method: Callable[..., PyTree], args: PyTree, kwargs: PyTree, context: InterceptorContext
) -> PyTree:
    """Intercepts the call of the cell. A module around it would change the paths of its parameters."""
    is_of_cell = context.method_name == "__call__" and bool(args) and isinstance(args[0], flax_rnn.Counted)
    return resets.step(method, *args) if is_of_cell else method(*args, **kwargs)


class RNN(nn.RNN, kw_only=True):
    """`flax.linen.RNN`, with its arguments, results, initial weights and parameter paths.

    It differs from Flax's class as `pallas_ops.nnx.RNN` does.
    """

    implementation: Implementation = None

    def __call__(
        self,
        inputs: jax.Array,
        *,
        initial_carry: PyTree = None,
        init_key: jax.Array | None = None,
        seq_lengths: jax.Array | None = None,
        resets: ArrayLike | None = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
    ) -> PyTree:
        """Flax's call, and `resets` as in `pallas_ops.gru`: where non-zero, the carry is zeroed before that step."""
        settings = flax_rnn.Settings.of(
            self, return_carry=return_carry, time_major=time_major, reverse=reverse, keep_order=keep_order
        )
        call = flax_rnn.Call(checks.as_array("inputs", inputs), self.cell.num_feature_axes, settings)
        if initial_carry is None:
            key = jax.random.key(0) if init_key is None else init_key
            initial_carry = self.cell.initialize_carry(key, call.step_shape)
        own_call: Callable[..., PyTree] = functools.partial(super().__call__, **settings._asdict())

        def flax_call(x: jax.Array, carry: PyTree, lengths: jax.Array | None, resets: flax_rnn.Resets | None) -> PyTree:
            if resets is None:
                return own_call(x, initial_carry=carry, seq_lengths=lengths)
            with nn.intercept_methods(functools.partial(_resetting, resets)):
                return own_call(x, initial_carry=carry, seq_lengths=lengths)

        return call.run(flax_call, initial_carry, seq_lengths, resets, self.implementation)


class TrainState(train_state.TrainState):
    """`flax.training.train_state.TrainState`, calling `tx.step` where `tx` has one. Its fields are the same."""

    def apply_gradients(self, *, grads: PyTree, **kwargs: PyTree) -> Self:
        """Returns the state after one step, with `kwargs` replacing further fields."""
        step = stepping.fused_step("TrainState.apply_gradients", self.tx)
        if step is None:
            return super().apply_gradients(grads=grads, **kwargs)
        if isinstance(grads, Mapping) and OVERWRITE_WITH_GRADIENT in grads:  # FP8 scales, which have no optimizer state
            params, opt_state = step(grads["params"], self.opt_state, self.params["params"])
            params = {"params": params, OVERWRITE_WITH_GRADIENT: grads[OVERWRITE_WITH_GRADIENT]}
        else:
            params, opt_state = step(grads, self.opt_state, self.params)
        return self.replace(step=self.step + 1, params=params, opt_state=opt_state, **kwargs)
