"""What `adam`, `adamw`, `chain` and `partition` return, and how they step as members of one another.

A step has two phases. `begin` looks at the gradients, and says whether it wants the step skipped. `finish` is then told
whether any member of the whole transformation did. So all skip together, and a fused step still works in place.
"""

import abc
import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax

from pallas_ops._adamw.trees import is_none
from pallas_ops._core.trees import PyTree

type ExtraArgs = Mapping[str, PyTree]


class Output(enum.Enum):
    """What a step returns beside the new state."""

    PARAMS = enum.auto()
    UPDATES = enum.auto()  # for `optax.apply_updates`
    UNROUNDED_UPDATES = enum.auto()  # for a later member of a chain, which may rescale them


class PendingStep(NamedTuple):
    """A step that has begun."""

    finish: Callable[[jax.Array | None], tuple[PyTree, PyTree]]  # Given whether to skip, returns the output and state.
    skip: jax.Array | None = None  # whether it wants the step skipped, or None if it never does
    rounding_count: jax.Array | None = None  # If it rounds parameters stochastically, a count to seed the noise.


class StepFunction(Protocol):
    def __call__(self, grads: PyTree, state: PyTree, params: PyTree, **extra_args: PyTree) -> tuple[PyTree, PyTree]: ...


class Stepper(abc.ABC):
    """The owner of a transformation's `update`, and of its `step`."""

    @abc.abstractmethod
    def begin(self, grads: PyTree, state: PyTree, params: PyTree, output: Output, extra: ExtraArgs) -> PendingStep: ...

    @property
    def has_step(self) -> bool:
        return True

    def update(
        self, updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: PyTree
    ) -> tuple[PyTree, PyTree]:
        """Turns gradients into updates for `optax.apply_updates`, and returns them with the new state."""
        pending = self.begin(updates, state, params, Output.UPDATES, extra_args)
        return pending.finish(pending.skip)

    def step(self, grads: PyTree, state: PyTree, params: PyTree, **extra_args: PyTree) -> tuple[PyTree, PyTree]:
        """Returns the new parameters and state. Both are updated in place if the enclosing `jit` donates them."""
        pending = self.begin(grads, state, params, Output.PARAMS, extra_args)
        return pending.finish(pending.skip)


class Transformation(optax.GradientTransformationExtraArgs):
    """An optax transformation that can also apply its own updates."""

    @property
    def step(self) -> StepFunction:
        """`step(grads, state, params) -> (params, state)`."""
        owner = _owner(self)
        if owner is None or not owner.has_step:
            raise AttributeError(
                "this transformation has no step: its update was replaced, or it is a chain whose last member has none"
            )
        return owner.step


def _owner(tx: optax.GradientTransformation) -> Stepper | None:
    """It is found through `update`, so that it survives whatever copies the tuple, and goes if `update` is replaced."""
    owner = getattr(tx.update, "__self__", None)
    return owner if isinstance(owner, Stepper) else None


def step_of(tx: optax.GradientTransformation) -> StepFunction | None:
    """`tx.step`, if there is one. It need not be ours."""
    step = getattr(tx, "step", None)
    return step if callable(step) else None


def as_member(name: str, tx: optax.GradientTransformation) -> Stepper:
    """Any transformation, as a member of a chain or a partition."""
    if not all(callable(getattr(tx, method, None)) for method in ("init", "update")):
        raise TypeError(f"{name} must have init and update, but got {type(tx).__name__}.")
    return _owner(tx) or _Foreign(optax.with_extra_args_support(tx), step_of(tx))


@dataclasses.dataclass(frozen=True, eq=False)
class _Foreign(Stepper):
    """A transformation that is not ours. It cannot be told to skip, so its results are discarded afterwards."""

    tx: optax.GradientTransformationExtraArgs
    own_step: StepFunction | None

    @property
    def has_step(self) -> bool:
        return self.own_step is not None

    def begin(self, grads: PyTree, state: PyTree, params: PyTree, output: Output, extra: ExtraArgs) -> PendingStep:
        def finish(skip: jax.Array | None) -> tuple[PyTree, PyTree]:
            if output is Output.PARAMS and self.own_step is not None:
                return unless_skipped(skip, (params, state), self.own_step(grads, state, params, **extra))
            updates, new_state = self.tx.update(grads, state, params, **extra)
            if output is Output.PARAMS:
                return unless_skipped(skip, (params, state), (apply_updates(params, updates), new_state))
            return _zeros_if_skipped(skip, updates), unless_skipped(skip, state, new_state)

        return PendingStep(finish)


def any_skips(steps: Iterable[PendingStep]) -> jax.Array | None:
    skips = [step.skip for step in steps if step.skip is not None]
    return functools.reduce(jnp.logical_or, skips) if skips else None


def first_rounding_count(steps: Iterable[PendingStep]) -> jax.Array | None:
    return next((step.rounding_count for step in steps if step.rounding_count is not None), None)


def unless_skipped(skip: jax.Array | None, old: PyTree, new: PyTree) -> PyTree:
    if skip is None:
        return new
    return jax.tree.map(lambda before, after: after if after is before else jnp.where(skip, before, after), old, new)


def _is_void(update: jax.Array | None) -> bool:
    """float0 is the dtype of an integer's gradient."""
    return update is None or jax.typeof(update).dtype == jax.dtypes.float0


def _zeros_if_skipped(skip: jax.Array | None, updates: PyTree) -> PyTree:
    if skip is None:
        return updates
    return jax.tree.map(lambda x: x if _is_void(x) else jnp.where(skip, jnp.zeros_like(x), x), updates)


def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """`optax.apply_updates`, for trees that may also hold frozen integers."""

    def apply(update: jax.Array, param: PyTree) -> PyTree:
        if _is_void(update):
            return param
        dtype = jax.typeof(param).dtype
        if not jnp.issubdtype(dtype, jnp.inexact):
            update = jnp.asarray(update).astype(dtype)  # A sum in float32 would lose the low bits of packed weights.
        return optax.apply_updates(param, update)

    return jax.tree.map(apply, updates, params, is_leaf=is_none)
