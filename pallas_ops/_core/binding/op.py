"""What an op gives the binding.

An op is a frozen dataclass that holds every static setting, and whose `repr` has all that decides its kernels. Its
arguments are two pytrees, such as named tuples with None for what is absent. `Data` has a row for each example of a
batch, and `Weights` are shared by the batch.

Methods in plain JAX see one example. Methods that plan or launch see one device's shard, with data, outputs, residuals
and cotangents shaped `[group, batch, ...]` and weights shaped `[group, ...]`. Each group has its own weights, as under
a `vmap` over them. Only methods that compute get values: the others may read shapes and dtypes alone.
"""

import abc
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import ClassVar, NamedTuple

import jax

from pallas_ops._core.binding.planner import Planner
from pallas_ops._core.card import Card
from pallas_ops._core.meshes import Label, Labels
from pallas_ops._core.trees import Arrays, PyTree


@dataclasses.dataclass(frozen=True)
class Axes:
    """The axes of an array along which the op works on pieces apart, so that devices may share them out."""

    labelled: Mapping[int, Label]

    def labels(self, ndim: int) -> Labels:
        by_axis = {axis % ndim: label for axis, label in self.labelled.items()}
        return tuple(map(by_axis.get, range(ndim)))


WHOLE = Axes({})


def channels(axis: int, units: int) -> Axes:
    """One axis of `units` pieces. XLA has to gather an axis of one piece too, so that is no reason for XLA."""
    return Axes({axis: Label("channels", units)})


class Arguments[Data, Weights](NamedTuple):
    """Something for some of an op's arguments, such as their tangents, with None in the place of the others."""

    data: Data
    weights: Weights


class Op[Data, Weights, Plan](abc.ABC):
    """An op with a forward kernel. Its derivatives are those of its reference."""

    # Such an op broadcasts its arguments, so any that a `vmap` leaves unmapped comes without the batch axis. And it may
    # make NaN of the zeros that pad an uneven shard, so it gets even shards only. It checks its own dtypes.
    runs_users_code: ClassVar[bool] = False

    @abc.abstractmethod
    def reference(self, data: Data, weights: Weights) -> Arrays:
        """The outputs in plain JAX. If the caller gives `run` any batch axes, it must take those too."""

    def output_types(self, data: Data, weights: Weights) -> Sequence[jax.ShapeDtypeStruct]:
        """Those of `reference`, for an op that can say so without tracing it."""
        return jax.eval_shape(self.reference, data, weights)

    def axes(self, data: Data, weights: Weights) -> PyTree:
        """A prefix of `(data, weights, outputs)` with `Axes` for leaves."""
        return WHOLE

    def limit(self, card: Card, data: Data, weights: Weights) -> str | None:
        """Why the kernels cannot take these types, if they cannot."""
        return None

    def slower(self, card: Card, data: Data, weights: Weights) -> str | None:
        """Why XLA is faster at the whole op, if it is."""
        return None

    @abc.abstractmethod
    def plan(self, planner: Planner, data: Data, weights: Weights) -> Plan:
        """Tells `planner` the path of each part of `forward`, which runs only if some part takes a kernel."""

    @abc.abstractmethod
    def forward(self, plan: Plan, data: Data, weights: Weights) -> Arrays:
        """What `reference` gives. It imports the kernels when it is called, so that XLA's path never loads Pallas."""


class DifferentiableOp[Data, Weights, Plan, BackwardPlan](Op[Data, Weights, Plan]):
    """An op that also has a backward kernel. Forward mode takes its tangents from the reference."""

    @abc.abstractmethod
    def plan_backward(
        self, planner: Planner, data: Data, weights: Weights, wanted: Arguments[Data, Weights]
    ) -> BackwardPlan:
        """As `plan`. `wanted` has the arguments whose gradients are asked for."""

    @abc.abstractmethod
    def backward(
        self,
        plan: BackwardPlan,
        data: Data,
        weights: Weights,
        residuals: Arrays,
        cotangents: Arrays,
        wanted: Arguments[Data, Weights],
    ) -> PyTree:
        """The gradients, like `(data, weights)`, with a weight's summed over the batch. Unwanted ones may be None."""


class LinearOp[Data, Weights, Plan, BackwardPlan](DifferentiableOp[Data, Weights, Plan, BackwardPlan]):
    """An op that is linear in each argument. Its kernels also serve forward mode and `jax.linear_transpose`.

    If it has only one argument, its derivatives do not keep that, and get its type in its place.
    """

    @abc.abstractmethod
    def tangent(self, plan: Plan, data: Data, weights: Weights, moved: Arguments[Data, Weights]) -> Arrays:
        """The outputs' tangents, on the plan of `forward`. `moved` has the tangents that are not zero."""


class SavingOp[Data, Weights, Plan, BackwardPlan](DifferentiableOp[Data, Weights, Plan, BackwardPlan]):
    """An op whose forward pass saves *residuals* for the backward pass, when it is differentiated."""

    @abc.abstractmethod
    def reference_saving(self, data: Data, weights: Weights) -> Arrays:
        """The outputs and then the residuals, in plain JAX. Under Auto mesh axes, the kernels may read these."""

    def plan_saving(self, planner: Planner, data: Data, weights: Weights) -> Plan:
        """The plan for `forward_saving`, if it needs one of its own."""
        return self.plan(planner, data, weights)

    @abc.abstractmethod
    def forward_saving(self, plan: Plan, data: Data, weights: Weights) -> Arrays:
        """What `reference_saving` gives."""

    def residual_types(self, data: Data, weights: Weights) -> Sequence[jax.ShapeDtypeStruct]:
        outputs = len(self.output_types(data, weights))
        return jax.eval_shape(self.reference_saving, data, weights)[outputs:]

    def residual_axes(self, number: int, ndim: int) -> Axes:
        """By default a residual stays whole, and XLA learns nothing about one from how it splits another."""
        return Axes({axis: Label(("saved", number, axis), units=1) for axis in range(ndim)})

    def linearized(self, data: Data, weights: Weights, residuals: Arrays, moved: Arguments[Data, Weights]) -> Arrays:
        """The outputs' tangents in plain JAX. An op may take them from its residuals, and save a forward pass."""
        each = functools.partial(jax.tree.map, is_leaf=lambda node: node is None)

        def of_moving(moving: PyTree) -> Arrays:
            return self.reference(*each(lambda new, old: old if new is None else new, moving, (data, weights)))

        moving = each(lambda tangent, x: None if tangent is None else x, tuple(moved), (data, weights))
        return jax.jvp(of_moving, [moving], [tuple(moved)])[1]
