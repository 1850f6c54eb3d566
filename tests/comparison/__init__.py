"""A seeded random comparison of every op with float64: `python -m tests.comparison --help`.

An op joins `OPS` with a module that has `draw(rng, large) -> Case` and `branches(plans) -> {name: is it taken}`.
"""

import dataclasses
import functools
import operator
import types

import jax
import numpy as np

import pallas_ops
from pallas_ops._core.explain import sites_of
from tests.adamw import draws as adamw
from tests.causal import draws as causal
from tests.cells import draws as cells
from tests.comparison.case import Case
from tests.comparison.transforms import TRANSFORMS
from tests.conv import draws as conv
from tests.pool import draws as pool
from tests.rnn import draws as rnn
from tests.scan import draws as scan
from tests.support.accuracy import assert_close, relative_error


def _recurrent(cell):
    return types.SimpleNamespace(draw=functools.partial(rnn.draw, cell=cell), branches=rnn.branches)


def _loops(kind):
    return types.SimpleNamespace(draw=lambda *args: scan.draw(*args, kind), branches=lambda plans: scan.branches(plans))


OPS = {
    "conv": conv,
    "causal": causal,
    "gru": _recurrent("gru"),
    "lstm": _recurrent("lstm"),
    "lanes": _loops("lanes"),
    "rows": _loops("rows"),
    "associative": _loops("associative"),
    "cells": cells,
    "pool": pool,
    "adamw": adamw,
}


@dataclasses.dataclass(frozen=True)
class Draw:
    """Everything follows from the op and the seed."""

    op: str
    seed: int
    large: bool = False  # too large for the interpreter
    card: str | None = None

    @functools.cached_property
    def _drawn(self) -> tuple[Case, str, str | None]:
        rng = np.random.default_rng(self.seed)
        transform = rng.choice(list(TRANSFORMS), p=[0.5] + [0.5 / (len(TRANSFORMS) - 1)] * (len(TRANSFORMS) - 1))
        implementation = None if self.large and rng.random() < 0.15 else "mosaic"
        with pallas_ops.options(card=self.card):
            return OPS[self.op].draw(rng, self.large), transform, implementation

    def __str__(self):
        case, transform, implementation = self._drawn
        return f"{case.text}, {transform}, {implementation=}"

    def _options(self):
        return pallas_ops.options(card=self.card, implementation=self._drawn[2])

    @functools.cached_property
    def _program(self):
        case, transform, _ = self._drawn
        return TRANSFORMS[transform](case)

    @functools.cached_property
    def branches(self):
        """Which branches of the planner it takes. That needs neither a compiler nor a GPU."""
        function, args, _ = self._program
        with self._options():
            plans = [d.plan for site in sites_of(function, *args) for d in site.decisions if d.plan]
        found = self._drawn[0].branches | OPS[self.op].branches(plans) if plans else {}
        return {f"{self.op}: {name}": int(bool(taken)) for name, taken in found.items()}

    def check(self):
        """Says whether some result needed the allowance of `Case.may_magnify`."""
        case = self._drawn[0]
        function, args, expected = self._program
        with self._options():
            got = jax.jit(function)(*args)
        want = jax.tree.leaves(expected())
        bounds = [case.bound(a.dtype) for a in jax.tree.leaves(got)]
        is_magnified = case.may_magnify and any(
            map(operator.gt, map(relative_error, jax.tree.leaves(got), want), bounds)
        )
        if is_magnified:
            with pallas_ops.options(implementation="xla"):
                errors = map(relative_error, jax.tree.leaves(jax.jit(function)(*args)), want)
            bounds = [max(bound, 4 * error) for bound, error in zip(bounds, errors, strict=True)]
        for (path, a), b, bound in zip(jax.tree.leaves_with_path(got), want, bounds, strict=True):
            assert_close({jax.tree_util.keystr(path): a}, [b], bound)
        return is_magnified


def aimed(op, seeds, counts, **settings):
    """Of the draws with these seeds, the one whose branches have been taken least."""

    def novelty(draw):
        return sum(1 / (1 + counts[name]) ** 2 for name, taken in draw.branches.items() if taken)

    return max((Draw(op, seed, **settings) for seed in seeds), key=novelty)
