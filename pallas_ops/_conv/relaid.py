"""Channels first on a kernel that has channels last alone: XLA transposes the arrays on the way in and out."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from pallas_ops._conv.geometry import Pass
from pallas_ops._core.card import Card, Needs

_FEW_TAPS = 9


def too_close(card: Card, conv: Pass) -> str | None:
    """With few taps, the transposes take most of what a kernel gains."""
    return card.too_close("a small window in another layout") if conv.taps <= _FEW_TAPS else None


@dataclasses.dataclass(frozen=True)
class Relaid:
    conv: Pass
    inner: Any  # the plan for channels last

    @property
    def needs(self) -> Needs:
        return self.inner.needs

    def slower(self, card: Card) -> str | None:
        return self.inner.slower(card) or too_close(card, self.conv)

    def target(self, source: jax.Array, weights: jax.Array, bias: jax.Array | None) -> jax.Array:
        return self._first(self.inner.target(_last(source), weights, bias))

    def partial_gradients(self, source: jax.Array, partner: jax.Array) -> jax.Array:
        return self.inner.partial_gradients(_last(source), _last(partner))

    def run(self, source: jax.Array, *, weights: jax.Array, partner: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Both at once, as a `OneKernel` gives them."""
        target, partials = self.inner.run(_last(source), weights=weights, partner=_last(partner))
        return self._first(target), partials

    def _first(self, target: jax.Array) -> jax.Array:
        copies, batch, channels, *space = self.conv.target_shape
        return jnp.moveaxis(target.reshape(copies, batch, *space, channels), -1, 2)


def _last(array: jax.Array) -> jax.Array:
    return jnp.moveaxis(array, 2, -1)
