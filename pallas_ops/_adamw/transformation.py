"""What `adam`, `adamw` and `chain` return."""

import abc
from collections.abc import Callable
from typing import Any

import optax


class Stepper(abc.ABC):
    """The owner of an `update` that has a fused form."""

    @abc.abstractmethod
    def step(self, grads: Any, state: Any, params: Any, **extra_args: Any) -> tuple[Any, Any]: ...


class Transformation(optax.GradientTransformationExtraArgs):
    """An optax transformation that can also apply its own updates."""

    @property
    def step(self) -> Callable[..., tuple[Any, Any]]:
        """`step(grads, state, params) -> (params, state)`."""
        # Found through `update`, so that it survives whatever copies the tuple, and goes if `update` is replaced.
        owner = getattr(self.update, "__self__", None)
        if not isinstance(owner, Stepper):
            raise AttributeError(
                "this transformation has no step: its update was replaced, or it is a chain whose last member has none"
            )
        return owner.step
