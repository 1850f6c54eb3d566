"""`options`: what calls mean by `implementation=None`, and which card they plan for."""

import contextlib
import dataclasses
from collections.abc import Iterator
from types import EllipsisType
from typing import Any, Literal

import jax

from pallas_ops._core.card import CARDS, CardName

Implementation = Literal["mosaic", "xla"] | None


@dataclasses.dataclass(frozen=True)
class Options:
    implementation: Implementation = None
    card: CardName | None = None
    record: Any = None  # where `explain` collects decisions


current = jax.make_user_context(Options())


@contextlib.contextmanager
def changed(**changes: Any) -> Iterator[None]:
    with current(dataclasses.replace(current.value, **changes)):
        yield


def check_implementation(implementation: Any) -> None:
    if not (implementation is None or (isinstance(implementation, str) and implementation in ("mosaic", "xla"))):
        raise ValueError(f'implementation must be None, "mosaic" or "xla", but got {implementation!r}.')


def options(
    *, implementation: Implementation | EllipsisType = ..., card: CardName | EllipsisType | None = ...
) -> contextlib.AbstractContextManager[None]:
    """A context for the calls that are traced inside it. It is part of `jit`'s cache key.

    An option that is left out keeps its outer value.

    Args:
      implementation: What a call's own `implementation=None` then means.
      card: The card to choose and plan for, or None for the device that is there. That is how to lower, export or
        `explain` for a card that is absent, and how a larger card runs a smaller one's plans.

    Example:
      >>> with options(implementation="xla"):
      ...     pallas_ops.adaptive_avg_pool2d(jnp.ones((4, 4, 1)), 1).shape
      (1, 1, 1)
    """
    if implementation is not ...:
        check_implementation(implementation)
    if not (card is ... or card is None or (isinstance(card, str) and card in CARDS)):
        raise ValueError(f"card must be None or one of {', '.join(map(repr, CARDS))}, but got {card!r}.")
    given = {"implementation": implementation, "card": card}
    return changed(**{name: value for name, value in given.items() if value is not ...})
