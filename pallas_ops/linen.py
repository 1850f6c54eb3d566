"""A GRU layer and a train state for Flax linen."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state
from jax.typing import ArrayLike

from pallas_ops._core.options import Implementation
from pallas_ops._layers import initializers, stack, stepping

__all__ = ["GRU", "TrainState"]


class _Direction(nn.Module):
    """The weights of one layer and direction."""

    @nn.compact
    def __call__(self, shapes: dict[str, Any], dtype: Any) -> dict[str, Any]:
        return {
            name: self.param(name, initializers.FLAX[name], shape, dtype) for name, shape in shapes.items() if shape
        }


class GRU(nn.Module):
    """Stacked and optionally bidirectional GRU layers over whole sequences.

    Layer `i` holds `kernel`, `recurrent_kernel`, `bias` and `recurrent_bias` under `forward_i` and `backward_i`.
    The attributes are the arguments of `pallas_ops.nnx.GRU`, and `deterministic`, which turns dropout off. Where
    there is dropout, give `deterministic` either here or in the call; keys come from the `dropout` stream.
    """

    hidden_features: int
    _: dataclasses.KW_ONLY
    num_layers: int = 1
    bidirectional: bool = False
    dropout_rate: float = 0.0
    use_bias: bool = True
    time_major: bool = False
    dtype: Any = None
    param_dtype: Any = jnp.float32
    precision: Any = None
    implementation: Implementation = None
    deterministic: bool | None = None

    @nn.compact
    def __call__(
        self,
        x: ArrayLike,
        *,
        initial_carry: ArrayLike | None = None,
        seq_lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        deterministic: bool | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Returns the carry `[num_layers * directions, ..., H]` and the outputs `[..., T, directions * H]`."""
        names = (field.name for field in dataclasses.fields(stack.Stack) if field.name not in ("cell", "in_features"))
        layers = stack.Stack(in_features=stack.features(x), **{name: getattr(self, name) for name in names})

        def weights(direction: str) -> list[dict[str, Any]]:
            return [
                _Direction(name=f"{direction}_{layer}")(layers.shapes(layer), self.param_dtype)
                for layer in range(self.num_layers)
            ]

        def dropout(x: jax.Array, _layer: int) -> jax.Array:
            if nn.merge_param("deterministic", self.deterministic, deterministic):
                return x
            return stack.dropped(x, self.dropout_rate, self.make_rng("dropout"))

        forward, backward = weights("forward"), weights("backward") if self.bidirectional else []
        return layers(forward, backward, dropout, x, initial_carry, seq_lengths, resets)


class TrainState(train_state.TrainState):
    """`flax.training.train_state.TrainState`, calling `tx.step` where `tx` has one. Its fields are the same."""

    def apply_gradients(self, *, grads: Any, **kwargs: Any) -> Self:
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
