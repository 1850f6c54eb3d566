"""Adam and AdamW as optax sees them: the state's tree, `init`, `update` and `step`."""

import dataclasses
import functools
import warnings
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from pallas_ops._adamw import hyperparameters, plan, trees
from pallas_ops._adamw.rule import Hyper, Leaf, Variant
from pallas_ops._adamw.step import step
from pallas_ops._adamw.transformation import Stepper
from pallas_ops._core import checks, meshes
from pallas_ops._core.options import Implementation
from pallas_ops._core.request import Request

_FLOAT16_NU = (
    "{} is storing nu in float16, which cannot hold the squares of gradients below about 0.005 or above 255. "
    "Steps there stay near or below the learning rate, but are not Adam's. Pass nu_dtype=jnp.float32."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer(Stepper):
    """The checked arguments of `adam` or `adamw`."""

    name: Literal["adam", "adamw"]
    learning_rate: Any
    b1: Any
    b2: Any
    eps: Any
    eps_root: Any
    mu_dtype: Any
    weight_decay: Any
    mask: Any
    nesterov: bool
    nu_dtype: Any
    stochastic_rounding: bool
    max_grad_norm: Any
    skip_nonfinite: bool
    norm_axes: tuple[Any, ...] | None
    implementation: Implementation

    @property
    def _rates(self) -> dict[str, Any]:
        """The arguments that may be schedules. Each has a part of the state, after Adam's own."""
        decay = {"weight_decay": self.weight_decay} if self.name == "adamw" else {}
        return {**decay, "learning_rate": self.learning_rate}

    def init(self, params: Any) -> Any:
        """The state before the first step: the tree that optax makes."""
        params = jax.tree.map(lambda p: jnp.zeros_like(p) if isinstance(p, jax.ShapeDtypeStruct) else p, params)
        arrays = jax.tree.map_with_path(functools.partial(trees.inexact_array, "params"), params)
        mu, nu = (optax.tree.zeros_like(arrays, dtype) for dtype in (self.mu_dtype, self.nu_dtype))
        if any(x.dtype == jnp.float16 for x in jax.tree.leaves(nu)):
            warnings.warn(_FLOAT16_NU.format(self.name), stacklevel=2)
        # The mask takes part in the state's structure alone, so it need not be evaluated.
        decay = optax.add_decayed_weights(self.weight_decay, None if self.mask is None else True)
        adam = optax.ScaleByAdamState(jnp.zeros((), jnp.int32), mu, nu)
        parts = {"weight_decay": decay, "learning_rate": optax.scale_by_learning_rate(self.learning_rate)}
        return adam, *(parts[name].init(params) for name in self._rates)

    def update(self, updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        """Turns gradients into updates for `optax.apply_updates`, and returns them with the new state."""
        return self._advance(updates, state, params, applies=False)

    def step(self, grads: Any, state: Any, params: Any, **extra_args: Any) -> tuple[Any, Any]:
        """Returns the new parameters and state. Both are updated in place if the enclosing `jit` donates them."""
        return self._advance(grads, state, params, applies=True)

    def _advance(self, grads: Any, state: Any, params: Any, *, applies: bool) -> tuple[Any, Any]:
        if params is None and grads is not None and (applies or self.name == "adamw"):
            purpose = "for weight decay" if self.name == "adamw" else "to apply its step to"
            raise ValueError(f"{self.name} needs params, {purpose}, but got None.")
        trees.check_state(self.name, state, self._rates)
        adam, *schedules = state
        flat = trees.Flat.of(grads, params, adam, self.mask)
        results, (count, schedules) = step(
            flat.leaves,
            (adam.count, schedules),
            self._hyper(schedules),
            self.max_grad_norm,
            labels=flat.labels,
            variant=Variant(applies, self.nesterov, self.stochastic_rounding, self.skip_nonfinite, self.norm_axes),
            request=self._request(flat.leaves, applies),
        )
        first, mu, nu = flat.rebuild(results, applies)
        return first, (optax.ScaleByAdamState(count, mu, nu), *schedules)

    def _hyper(self, schedules: list[Any]) -> Hyper:
        states = dict(zip(self._rates, schedules, strict=True))

        def current(name: str, value: Any) -> Any:
            if not callable(value):
                return value
            return hyperparameters.scalar(f"the value of the {name} schedule", value(*jax.tree.leaves(states[name])))

        return Hyper(
            current("learning_rate", self.learning_rate),
            current("weight_decay", self.weight_decay),
            self.eps,
            self.eps_root,
            *hyperparameters.decay_terms(self.b1),
            *hyperparameters.decay_terms(self.b2),
        )

    def _request(self, leaves: list[Leaf], applies: bool) -> Request:
        name = f"{self.name}.{'step' if applies else 'update'}"
        request = Request.of(name, self.implementation, jax.tree.leaves(leaves))
        sizes = [meshes.least_shard(leaf.mu) for leaf in leaves if not checks.shape_limit(leaf.param.shape)]
        with_norm = self.max_grad_norm is not None or self.skip_nonfinite
        return request.slower(plan.slower(request.card, sizes, with_norm=with_norm))
