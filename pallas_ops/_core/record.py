"""Collects decisions for `explain`. Only lowering adds one, so a call that is traced and then dropped leaves none."""

import dataclasses
import uuid
from typing import Literal

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir


@dataclasses.dataclass(frozen=True)
class Decision:
    part: str  # such as a convolution's pass; empty for the whole call
    path: Literal["mosaic", "xla"]
    reason: str
    operands: tuple[jax.ShapeDtypeStruct, ...]
    plan: object


@dataclasses.dataclass(eq=False)
class Site:
    """One call in the user's program. Its forward and backward passes, and any copies of them, share it."""

    op: str
    decisions: list[Decision] = dataclasses.field(default_factory=list)
    awaits_partitioner: bool = False
    token: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)  # keeps the compilation cache from answering


@dataclasses.dataclass(eq=False)
class Record:
    sites: list[Site] = dataclasses.field(default_factory=list)

    def new_site(self, op: str) -> Site:
        self.sites.append(Site(op))
        return self.sites[-1]


_mark_p = Primitive("pallas_ops_on_xla")


def mark(x: jax.Array, site: Site | None, decision: Decision) -> jax.Array:
    """`x`. If it or its derivative is ever lowered, `site` gets the decision."""
    return _mark_p.bind(x, site=site, decision=decision)


def _lower_mark(_ctx: mlir.LoweringRuleContext, x: ir.Value, *, site: Site, decision: Decision) -> list[ir.Value]:
    site.decisions.append(decision)
    return [x]


_mark_p.def_impl(lambda x, **_: x)
_mark_p.def_abstract_eval(lambda t, **_: t)
ad.deflinear2(_mark_p, lambda cotangent, _, **params: [mark(cotangent, **params)])
batching.defvectorized(_mark_p)
mlir.register_lowering(_mark_p, _lower_mark)
