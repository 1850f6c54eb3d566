"""Runs a step that has been taken apart."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from pallas_ops._core.steps.translate import Atom, type_of
from pallas_ops._core.trees import Arrays
from pallas_ops._scan.apart.body import function_of, is_fused, variables
from pallas_ops._scan.apart.split import Counter, Delay, Loop, Split
from pallas_ops._scan.apart.widening import widened

type RunLoop = Callable[[Loop, Arrays, Arrays, Arrays], tuple[Arrays, Arrays]]  # consts, init, xs -> carry, ys


@dataclasses.dataclass
class Run:
    """One scan. Arrays with a value for each step have time first."""

    split: Split
    length: int
    reverse: bool
    recomputes: bool  # whether the step was under `jax.checkpoint`, as the work outside the loops then is
    run_loop: RunLoop
    known: dict[Var, jax.Array] = dataclasses.field(default_factory=dict)

    def __call__(self, consts: Arrays, init: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
        body = self.split.body
        self.known.update(zip([*body.consts, *body.xs], [*consts, *xs], strict=True))
        self.known.update((old, x) for old, x in zip(body.carry, init, strict=True) if old in body.fixed)
        carry = list(init)
        for stage in self.split.stages:
            if isinstance(stage, Loop):
                own = stage.body
                starts = [init[number] for number in stage.carries]
                finals, ys = self.run_loop(stage, self._once(own.consts), starts, self._each_step(own.xs))
                self.known.update(zip(variables(own.ys), ys, strict=True))
                for number, final in zip(stage.carries, finals, strict=True):
                    carry[number] = final
            else:
                start = init[stage.carry]
                each, final = self._delayed(stage, start) if isinstance(stage, Delay) else self._counted(stage, start)
                self.known[body.carry[stage.carry]] = each
                carry[stage.carry] = final
        return carry, self._each_step(body.ys)

    def _delayed(self, stage: Delay, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The carry before each step, and after the last."""
        (new,) = self._each_step([self.split.body.new_carry[stage.carry]])
        if self.reverse:
            return lax.concatenate([new[1:], lax.expand_dims(start, [0])], 0), new[0]
        return lax.concatenate([lax.expand_dims(start, [0]), new[:-1]], 0), new[-1]

    def _counted(self, stage: Counter, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        (increment,) = self._once([stage.increment])
        counts = jax.vmap(lambda steps: start + steps * increment)(lax.iota(start.dtype, self.length + 1))
        each = counts[-2::-1] if self.reverse else counts[:-1]
        return each, counts[-1]

    def _compute(self, wanted: Sequence[Var]) -> None:
        """Adds some variables to `known`. Either they are all fixed, or none is."""
        body = self.split.body
        fixed = body.fixed
        missing = [variable for variable in wanted if variable not in self.known]
        if not missing:
            return
        is_fixed = missing[0] in fixed
        equations = [body.equations[number] for number in body.needed_for(missing, known=self.known)]
        equations = [equation for equation in equations if (equation.outvars[0] in fixed) == is_fixed]
        made = {result for equation in equations for result in equation.outvars}
        inputs = [x for x in variables(atom for equation in equations for atom in equation.invars) if x not in made]
        # What is not elementwise is kept, so that no later stage does it again.
        costly = (result for equation in equations if not is_fused(equation) for result in equation.outvars)
        missing = variables([*missing, *costly])
        function = function_of(inputs, widened(equations, fixed), missing)
        if not is_fixed:
            self._compute([variable for variable in inputs if variable in fixed])
            axes = [None if variable in fixed else 0 for variable in inputs]
            function = jax.vmap(jax.checkpoint(function) if self.recomputes else function, axes)
        self.known.update(zip(missing, function(*(self.known[variable] for variable in inputs)), strict=True))

    def _once(self, atoms: Sequence[Atom]) -> list[jax.Array]:
        """The values of some that are the same in every step."""
        self._compute(variables(atoms))
        return [self.known[x] if isinstance(x, Var) else jnp.asarray(x.val, type_of(x).dtype) for x in atoms]

    def _each_step(self, atoms: Sequence[Atom]) -> list[jax.Array]:
        changing = [variable for variable in variables(atoms) if variable not in self.split.body.fixed]
        self._compute(changing)

        def value(atom: Atom) -> jax.Array:
            if isinstance(atom, Var) and atom in changing:
                return self.known[atom]
            return lax.broadcast(self._once([atom])[0], [self.length])

        return list(map(value, atoms))
