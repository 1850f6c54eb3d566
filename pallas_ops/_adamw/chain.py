"""`optax.chain`, keeping the last member's `step`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import optax

from pallas_ops._adamw.transformation import Stepper, Transformation


@dataclasses.dataclass(frozen=True, eq=False)
class _Chain(Stepper):
    whole: optax.GradientTransformationExtraArgs
    leading: tuple[optax.GradientTransformationExtraArgs, ...]
    last_step: Callable[..., tuple[Any, Any]]

    def update(self, updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        """Each member's `update`, in turn."""
        return self.whole.update(updates, state, params, **extra_args)

    def step(self, grads: Any, state: Any, params: Any, **extra_args: Any) -> tuple[Any, Any]:
        """The others' `update`, and then the last member's `step`. Returns the new parameters and state."""
        if not (isinstance(state, tuple | list) and len(state) == len(self.leading) + 1):
            size = f" of length {len(state)}" if isinstance(state, tuple | list) else ""
            raise ValueError(
                f"state must be what chain's init returned, a tuple of length {len(self.leading) + 1}, but got "
                f"{type(state).__name__}{size}. The order of the arguments is grads, state, params."
            )
        states = list(state)
        for number, member in enumerate(self.leading):
            grads, states[number] = member.update(grads, states[number], params, **extra_args)
        params, states[-1] = self.last_step(grads, states[-1], params, **extra_args)
        return params, tuple(states)


def chain(*transformations: optax.GradientTransformation) -> Transformation:
    """`optax.chain`, with its values and state tree. If the last member has `step`, so does the chain.

    Args:
      transformations: Any of optax's transformations, or ours, in the order in which they apply.

    Returns:
      An `optax.GradientTransformationExtraArgs`. Its `step(grads, state, params) -> (params, state)` calls the other
      members' `update`, and then the last one's `step`.

    Example:
      >>> import jax.numpy as jnp, optax, pallas_ops
      >>> tx = pallas_ops.chain(optax.zero_nans(), pallas_ops.adam(0.5))
      >>> params = {"w": jnp.ones(2)}
      >>> params, state = tx.step({"w": jnp.array([3.0, jnp.nan])}, tx.init(params), params)
      >>> [round(float(w), 3) for w in params["w"]]
      [0.5, 1.0]
    """
    if not transformations:
        raise ValueError("chain needs at least one transformation, but got none.")
    for number, member in enumerate(transformations):
        if not all(callable(getattr(member, name, None)) for name in ("init", "update")):
            raise TypeError(f"transformations[{number}] must have init and update, but got {type(member).__name__}.")
    whole = optax.chain(*transformations)
    if not callable(step := getattr(transformations[-1], "step", None)):
        return Transformation(*whole)
    leading = tuple(map(optax.with_extra_args_support, transformations[:-1]))
    return Transformation(whole.init, _Chain(whole, leading, step).update)
