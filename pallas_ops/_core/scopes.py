"""Marks what our own calls give to XLA, so that `accelerate` does not offer it to the kernels again.

The mark is a name scope, because JAX keeps those with each equation through every transform.
"""

import contextlib
from collections.abc import Iterator

import jax
from jax.extend.source_info_util import NameStack

_ON_XLA = "pallas_ops_on_xla"


@contextlib.contextmanager
def on_xla() -> Iterator[None]:
    """Marks all that is traced inside it, with the bodies and the derivative rules of that."""
    with jax.named_scope(_ON_XLA):
        yield


def is_on_xla(names: NameStack) -> bool:
    return any(scope.name == _ON_XLA for scope in names.stack)
