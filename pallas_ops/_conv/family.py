"""What a family of kernels offers. Each is a folder, whose `best(card, conv, is_gradient)` gives a plan or None.

Kernels see arrays as flat memory. A family gives no plan for a layout that it does not have.
"""

import abc
from typing import Protocol

import jax

from pallas_ops._conv.geometry import Pass
from pallas_ops._core.card import Card, Needs

FULL_WIDTH = 64  # cuDNN is as fast as at dense layers with groups of this or twice this, in and out alike.


class Plan(Protocol):
    """Of a pass's target or of its kernel gradient. The methods that launch a kernel import it."""

    @property
    def needs(self) -> Needs: ...

    def slower(self, card: Card) -> str | None:
        """Why XLA is expected to beat this plan, if it is, from timings of both on an H100."""

    def target(self, source: jax.Array, weights: jax.Array, bias: jax.Array | None) -> jax.Array: ...

    def partial_gradients(self, source: jax.Array, partner: jax.Array) -> jax.Array:
        """`[copies, parts, weights]`, in float32."""


class OneKernel(abc.ABC):
    """A plan whose kernel gives the target, the kernel gradient, or both."""

    @abc.abstractmethod
    def run(self, source: jax.Array, **arrays: jax.Array | None) -> tuple[jax.Array, jax.Array]: ...

    def target(self, source: jax.Array, weights: jax.Array, bias: jax.Array | None) -> jax.Array:
        return self.run(source, weights=weights, bias=bias)[0]

    def partial_gradients(self, source: jax.Array, partner: jax.Array) -> jax.Array:
        return self.run(source, partner=partner)[1]


def is_common(conv: Pass) -> bool:
    """cuDNN has no fast kernels for narrow groups that are 3-D, or have an `lhs_dilation`."""
    return len(conv.axes) == 2 and not conv.is_spread


def has_slow_gradient(conv: Pass) -> bool:
    """Nor has XLA a fast kernel gradient for those, or for ones that are 1-D or dilated."""
    return not is_common(conv) or any(axis.is_trivial or axis.dilation > 1 for axis in conv.axes)


def cudnn_wins(conv: Pass) -> str:
    return f"cuDNN is faster at groups of {conv.width} channels with this window"
