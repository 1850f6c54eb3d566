"""`options`: what calls mean by `implementation=None`, and which card they plan for."""

import contextlib
import dataclasses
from collections.abc import Iterator
from types import EllipsisType
from typing import Literal

import jax
from jax.extend.source_info_util import NameStack

from pallas_ops._core.card import CARDS, CardName
from pallas_ops._core.record import Record
from pallas_ops._core.trees import PyTree

Implementation = Literal["mosaic", "xla"] | None


@dataclasses.dataclass(frozen=True)
class Options:
    implementation: Implementation = None
    card: CardName | None = None
    record: Record | None = None  # where `explain` collects decisions


current = jax.make_user_context(Options())


@contextlib.contextmanager
def changed(**changes: PyTree) -> Iterator[None]:
    with current(dataclasses.replace(current.value, **changes)):
        yield


class _ScopeName(str):
    """The name of a scope that `options` entered, with what it changed."""

    changes: dict[str, PyTree]


@contextlib.contextmanager
def _changed_in_scope(changes: dict[str, PyTree]) -> Iterator[None]:
    """A jaxpr forgets `current`, but keeps each equation's name scopes, from which `within` restores it."""
    name = _ScopeName(".".join(["pallas_ops_options", *(f"{option}_{value}" for option, value in changes.items())]))
    name.changes = changes
    with changed(**changes), jax.named_scope(name):
        yield


def within(names: NameStack) -> Options:
    """The options of an equation with these scopes: the current ones, and over them those that it was traced in."""
    found = current.value
    for scope in names.stack:
        if isinstance(scope.name, _ScopeName):
            found = dataclasses.replace(found, **scope.name.changes)
    return found


def check_implementation(implementation: object) -> None:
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
    return _changed_in_scope({name: value for name, value in given.items() if value is not ...})
