"""Recurrent layers for Equinox."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from pallas_ops._core.options import Implementation
from pallas_ops._core.trees import Shape
from pallas_ops._layers import initializers, stack
from pallas_ops._rnn.cell import Cell
from pallas_ops._rnn.gru import Gru
from pallas_ops._rnn.lstm import Lstm

__all__ = ["GRU", "LSTM"]


class _Layer[Carry, CarryLike](eqx.Module):
    """All of `GRU` and `LSTM` but the cell."""

    _cell: ClassVar[Cell]
    forward: tuple[dict[str, jax.Array | None], ...]
    backward: tuple[dict[str, jax.Array | None], ...]
    dropout: eqx.nn.Dropout | None  # None where there is none to do, so that every leaf is an array
    _stack: stack.Stack = eqx.field(static=True)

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
        inference: bool = False,
        key: jax.Array,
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
        keys = iter(jax.random.split(key, len(self._stack.shapes(0)) * num_layers * self._stack.directions))

        def draw(shape: Shape) -> jax.Array:
            return initializers.equinox(next(keys), shape, param_dtype, hidden_features)

        def weights(layer: int) -> dict[str, jax.Array | None]:
            return {name: None if shape is None else draw(shape) for name, shape in self._stack.shapes(layer).items()}

        self.forward = tuple(weights(layer) for layer in range(num_layers))
        self.backward = tuple(weights(layer) for layer in range(num_layers) if bidirectional)
        self.dropout = eqx.nn.Dropout(float(dropout_rate), inference) if self._stack.drops else None

    def __call__(
        self,
        x: ArrayLike,
        *,
        initial_carry: CarryLike | None = None,
        seq_lengths: ArrayLike | None = None,
        resets: ArrayLike | None = None,
        key: jax.Array | None = None,
        inference: bool | None = None,
    ) -> tuple[Carry, jax.Array]:
        """Returns the carry `[num_layers * directions, ..., H]` and the outputs `[..., T, directions * H]`.

        Dropout needs `key`, unless `inference`, given here or to the layer, turns it off.
        """

        def dropout(x: jax.Array, layer: int) -> jax.Array:
            assert self.dropout is not None
            is_off = self.dropout.inference if inference is None else inference
            if is_off or key is None:
                return self.dropout(x, inference=inference)  # which asks for a key if it needs one
            return stack.dropped(x, self.dropout.p, jax.random.fold_in(key, layer))

        return self._stack(self.forward, self.backward, dropout, x, initial_carry, seq_lengths, resets)


class GRU(_Layer[jax.Array, ArrayLike]):
    """Stacked and optionally bidirectional GRU layers over a whole sequence `[T, in_features]`, or a batch of them.

    Layer `i` holds dicts of `kernel`, `recurrent_kernel`, `bias` and `recurrent_bias` in `forward[i]` and
    `backward[i]`. The arguments are those of `pallas_ops.nnx.GRU`, with `key` for `rngs`, and `inference`, which
    turns dropout off, as `equinox.nn.inference_mode` does.
    """

    _cell = Gru()


class LSTM(_Layer[stack.Pair, tuple[ArrayLike, ArrayLike]]):
    """As `GRU`, with its arguments and paths. The carry is `(c, h)`, each `[num_layers * directions, ..., H]`."""

    _cell = Lstm()
