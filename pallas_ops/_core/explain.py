"""`explain`: which path each call in a function takes, and why."""

import collections
import dataclasses
from collections.abc import Callable, Iterator
from typing import Literal

import jax

from pallas_ops._core import options, record
from pallas_ops._core.trees import PyTree, split_arrays


@dataclasses.dataclass(frozen=True)
class Row:
    op: str
    path: Literal["mosaic", "xla"]
    reason: str
    part: str  # empty, unless the parts of one call take different paths
    operands: str


class Report(tuple[Row, ...]):
    """A sequence of rows that prints as a table."""

    def __repr__(self) -> str:
        lines = [("op", "operands", "path", "reason")]
        lines += [(f"{r.op} ({r.part})" if r.part else r.op, r.operands, r.path, r.reason) for r in self]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _described(decision: record.Decision) -> str:
    names = [f"{t.dtype}[{','.join(map(str, t.shape))}]" for t in decision.operands]
    if len(names) <= 3:
        return " ".join(names)
    return f"{' '.join(names[:2])} and {len(names) - 2} more"


def _rows(site: record.Site) -> Iterator[Row]:
    by_path = collections.defaultdict(list)
    for decision in site.decisions:
        by_path[decision.path].append(decision)
    shown = site.decisions[:1] if len(by_path) == 1 else {(d.part, d.path): d for d in site.decisions}.values()
    for decision in shown:
        part = decision.part if len(by_path) > 1 else ""
        yield Row(site.op, decision.path, decision.reason, part, _described(decision))


def sites_of(fun: Callable[..., PyTree], *args: PyTree, **kwargs: PyTree) -> list[record.Site]:
    """Lowers `fun` with zeros in place of the kernels."""
    arrays, rebuild = split_arrays((args, kwargs))

    def on_arrays(*arrays: jax.Array) -> list[jax.Array]:
        args, kwargs = rebuild(arrays)
        return split_arrays(fun(*args, **kwargs))[0]

    found = record.Record()
    with options.changed(record=found):
        lowered = jax.jit(on_arrays).lower(*arrays)
        if any(site.awaits_partitioner for site in found.sites):  # Only the compiler knows what Auto axes split.
            lowered.compile({"xla_gpu_autotune_level": 0})
    return found.sites


def explain(fun: Callable[..., PyTree]) -> Callable[..., Report]:
    """Returns a function that takes the arguments of `fun`, and reports the path of each op that `fun` would call.

    It traces and lowers, and runs nothing, so arrays may be `jax.ShapeDtypeStruct`s. Under Auto mesh axes it also
    compiles. Leaves that are not arrays reach `fun` as they are.

    The report has a row for each call, with `op`, `path` (`"mosaic"` or `"xla"`) and `reason`: the final decision,
    after `vmap` and sharding. Where the passes of a call differ, each has a row, and `part` names it. A function that
    `jit` traces once for several calls is listed once.

    Example:
      >>> x = jax.ShapeDtypeStruct((8, 13, 13, 64), jnp.bfloat16)
      >>> with pallas_ops.options(card="A100"):
      ...     explain(pallas_ops.adaptive_avg_pool2d)(x, 7)
      op                   operands              path    reason
      adaptive_avg_pool2d  bfloat16[8,13,13,64]  mosaic  they are the fastest path on A100
    """
    return lambda *args, **kwargs: Report(row for site in sites_of(fun, *args, **kwargs) for row in _rows(site))
