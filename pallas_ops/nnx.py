"""A GRU layer and an optimizer for Flax NNX."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike

from pallas_ops._core.options import Implementation
from pallas_ops._layers import initializers, stack, stepping

__all__ = ["GRU", "Optimizer"]


class _Direction(nnx.Module):
    """The weights of one layer and direction."""

    def __init__(self, shapes: dict[str, Any], dtype: Any, rngs: nnx.Rngs) -> None:
        for name, shape in shapes.items():
            param = shape and nnx.Param(initializers.FLAX[name](rngs.params(), shape, dtype))
            setattr(self, name, nnx.data(param))

    def weights(self) -> dict[str, Any]:
        """The weight arguments of `pallas_ops.gru`."""
        params = {name: getattr(self, name) for name in initializers.FLAX}
        return {name: None if param is None else param[...] for name, param in params.items()}


class GRU(nnx.Module):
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
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        precision: Any = None,
        implementation: Implementation = None,
        rngs: nnx.Rngs,
    ) -> None:
        self._stack = stack.Stack(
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
        self.in_features, self.hidden_features = in_features, hidden_features
        self.num_layers, self.bidirectional = num_layers, bidirectional
        shapes = [self._stack.shapes(layer) for layer in range(num_layers)]
        self.forward = nnx.List([_Direction(own, param_dtype, rngs) for own in shapes])
        self.backward = nnx.List([_Direction(own, param_dtype, rngs) for own in shapes if bidirectional])
        self.dropout = nnx.Dropout(float(dropout_rate), rngs=rngs if self._stack.drops else None)

    def __call__(
        self,
        x: ArrayLike,
        *,
        initial_carry: ArrayLike | None = None,
        seq_lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> tuple[jax.Array, jax.Array]:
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

        forward, backward = ([own.weights() for own in layers] for layers in (self.forward, self.backward))
        return self._stack(forward, backward, dropout, x, initial_carry, seq_lengths, resets)


class Optimizer(nnx.Optimizer):
    """`flax.nnx.Optimizer`, calling `tx.step` where `tx` has one. Its state is the same."""

    def update(self, model: Any, grads: Any, /, **kwargs: Any) -> Any:
        """Updates `model` and the state. Returns None after `tx.step`, which makes no updates; otherwise Flax's."""
        step = stepping.fused_step("Optimizer.update", self.tx)
        if step is None:
            return super().update(model, grads, **kwargs)
        params, grads = (nnx.as_pure(nnx.state(tree, self.wrt, graph=self.graph)) for tree in (model, grads))
        params, state = step(grads, nnx.as_pure(self.opt_state), params, **nnx.as_pure(kwargs))
        nnx.update(model, params)
        nnx.update(self.opt_state, nnx.state(state, graph=self.graph))
        self.step[...] += 1
        return None
