"""A cell's loop as the binding sees it. Its outputs are each final state, and then each of the `ys`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_ops._core import binding
from pallas_ops._core.card import Card, Needs
from pallas_ops._core.trees import Arrays, PyTree
from pallas_ops._rnn import plan as planning
from pallas_ops._rnn.layer import Layer
from pallas_ops._rnn.padding import pad, padded_units
from pallas_ops._rnn.residuals import in_kernel_order
from pallas_ops._rnn.tiling import Plan
from pallas_ops._scan.cells import arrays
from pallas_ops._scan.cells.step import Inputs, Step

type Data = arrays.Sequences[jax.Array]
type Weights = arrays.Weights[jax.Array]
type Arguments = binding.Arguments[Data, Weights]

_PRECISION = lax.Precision.DEFAULT  # `units.py` refuses a product that asks for more.


class CellPlan(NamedTuple):
    tiling: Plan[Step]
    is_used: list[bool]  # for each of the `ys`, whether it is read or, backward, has a cotangent

    @property
    def needs(self) -> Needs:
        return self.tiling.needs


@dataclasses.dataclass(frozen=True)
class Loop(binding.SavingOp[Data, Weights, CellPlan, CellPlan]):
    """Its data has at least one batch axis."""

    runs_users_code = True

    step: Step
    length: int
    reverse: bool
    time_major: bool  # how the arrays lie in memory. Those here are batch-major either way.

    # In plain JAX.

    def _scan(self, data: Data, weights: Weights, *, saves: bool) -> Arrays:
        step = self.step
        ndim = data.init[0].ndim

        def for_each_unit[R](function: Callable[[Inputs[jax.Array]], R]) -> Callable[[Inputs[jax.Array]], R]:
            return functools.reduce(lambda inner, _: jax.vmap(inner), range(ndim), function)

        def advance(states: list[jax.Array], xs: list[jax.Array]) -> tuple[list[jax.Array], Arrays]:
            def spread(array: jax.Array | None, count: int) -> list[jax.Array]:
                """Its parts, with the shape and the sharding of a state, as `vmap` demands."""
                parts = [] if array is None else jnp.split(array, count, -1)
                return [jnp.full_like(states[0], lax.broadcast_to_rank(part, ndim), part.dtype) for part in parts]

            streams = [spread(x, len(own)) for x, own in zip(xs, step.types.streams, strict=True)]
            parameters = spread(weights.parameters, len(step.types.parameters))
            unknown = [jnp.zeros_like(states[0], t.dtype) for t in step.types.products]
            inputs = Inputs(states, streams, parameters, unknown)
            operand = for_each_unit(lambda unit: step.function(unit).operand)(inputs)
            products = jnp.matmul(operand, weights.matrix, precision=_PRECISION, preferred_element_type=jnp.float32)
            by_gate = zip(jnp.split(products, step.gates, -1), step.types.products, strict=True)
            inputs = inputs._replace(products=[product.astype(t.dtype) for product, t in by_gate])
            outputs = for_each_unit(step.function)(inputs)
            residuals = for_each_unit(step.residuals)(inputs) if saves else []
            return outputs.states, [*outputs.ys, *(in_kernel_order(list(map(pad, array))) for array in residuals)]

        xs = [jnp.moveaxis(x, -2, 0) for x in data.streams]
        states, ys = lax.scan(advance, list(data.init), xs, self.length, self.reverse)
        return [*states, *(jnp.moveaxis(y, 0, -2) for y in ys)]

    def reference(self, data: Data, weights: Weights) -> Arrays:
        return self._scan(data, weights, saves=False)

    def reference_saving(self, data: Data, weights: Weights) -> Arrays:
        return self._scan(data, weights, saves=True)

    # Types, and how they may be sharded.

    def output_types(self, data: Data, weights: Weights) -> Sequence[jax.ShapeDtypeStruct]:
        hidden = weights.matrix.shape[0]
        types = self.step.output_types
        states = [jax.ShapeDtypeStruct((hidden,), t.dtype) for t in types.states]
        return [*states, *(jax.ShapeDtypeStruct((self.length, hidden), t.dtype) for t in types.ys)]

    def residual_types(self, data: Data, weights: Weights) -> Sequence[jax.ShapeDtypeStruct]:
        units = padded_units(weights.matrix.shape[0])
        return [jax.ShapeDtypeStruct((self.length, count * units), dtype) for dtype, count in self.step.residual_types]

    def axes(self, data: Data, weights: Weights) -> PyTree:
        features = binding.channels(-1, units=1)
        streams = [binding.WHOLE if is_shared else features for is_shared in self.step.is_shared]
        return arrays.Sequences([features] * self.step.states, streams), binding.WHOLE, features

    # On the kernels.

    def _layer(self, data: Data, weights: Weights) -> Layer[Step]:
        groups, batch, hidden = data.init[0].shape
        units = padded_units(hidden)
        return Layer(self.step, groups, batch, self.length, units, weights.matrix.dtype, self.time_major, self.reverse)

    def limit(self, card: Card, data: Data, weights: Weights) -> str | None:
        if too_wide := planning.limit(card, weights.matrix.shape[1]):
            return too_wide
        if not planning.fits(card, self._layer(data, weights)):
            return f"this cell needs more shared memory than {card.name} has"
        return None

    def slower(self, card: Card, data: Data, weights: Weights) -> str | None:
        return planning.slower(card, self._layer(data, weights))

    def _plan(self, planner: binding.Planner, data: Data, weights: Weights, *, backward: bool) -> CellPlan:
        tiling = planning.make_plan(planner.card, self._layer(data, weights), backward=backward)
        is_used = [self.step.states + number not in planner.idle for number in range(len(self.step.output_types.ys))]
        return planner.take("backward" if backward else "forward", CellPlan(tiling, is_used))

    def plan(self, planner: binding.Planner, data: Data, weights: Weights) -> CellPlan:
        return self._plan(planner, data, weights, backward=False)

    def plan_backward(self, planner: binding.Planner, data: Data, weights: Weights, wanted: Arguments) -> CellPlan:
        return self._plan(planner, data, weights, backward=True)

    def forward(self, plan: CellPlan, data: Data, weights: Weights) -> Arrays:
        from pallas_ops._scan.cells.kernels.forward import forward

        return forward(plan.tiling, data, weights, plan.is_used, saves=False)

    def forward_saving(self, plan: CellPlan, data: Data, weights: Weights) -> Arrays:
        from pallas_ops._scan.cells.kernels.forward import forward

        return forward(plan.tiling, data, weights, plan.is_used, saves=True)

    def backward(
        self, plan: CellPlan, data: Data, weights: Weights, residuals: Arrays, cotangents: Arrays, wanted: Arguments
    ) -> PyTree:
        from pallas_ops._scan.cells.kernels.backward import BackwardPass

        backward = BackwardPass(plan.tiling, plan.is_used, wanted, hidden=weights.matrix.shape[1])
        return backward.run(data, weights, residuals, cotangents, _PRECISION)
