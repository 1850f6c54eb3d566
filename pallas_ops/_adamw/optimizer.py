"""Adam and AdamW as optax sees them: the state's tree, `init`, and one step on trees."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from pallas_ops._adamw import hyperparameters, moments, plan, step, trees
from pallas_ops._adamw.hyperparameters import Number
from pallas_ops._adamw.rule import Hyper, Leaf, Variant, is_half
from pallas_ops._adamw.transformation import ExtraArgs, Output, PendingStep, Stepper
from pallas_ops._core import checks, meshes
from pallas_ops._core.options import Implementation
from pallas_ops._core.request import Request
from pallas_ops._core.trees import PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class Optimizer(Stepper):
    """The checked arguments of `adam` or `adamw`."""

    name: Literal["adam", "adamw"]
    learning_rate: Number | optax.Schedule
    b1: Number
    b2: Number
    eps: Number
    eps_root: Number
    mu_dtype: np.dtype | None
    weight_decay: Number | optax.Schedule
    mask: PyTree | Callable[[PyTree], PyTree] | None
    nesterov: bool
    nu_dtype: np.dtype | None
    stochastic_rounding: bool
    max_grad_norm: Number | None
    skip_nonfinite: bool
    norm_axes: meshes.Names | None
    implementation: Implementation

    @property
    def _rates(self) -> dict[str, Number | optax.Schedule]:
        """The arguments that may be schedules. Each has a part of the state, after Adam's own."""
        decay = {"weight_decay": self.weight_decay} if self.name == "adamw" else {}
        return {**decay, "learning_rate": self.learning_rate}

    @property
    def _needs_norm(self) -> bool:
        return self.max_grad_norm is not None or self.skip_nonfinite

    def init(self, params: PyTree) -> PyTree:
        """The state before the first step: the tree that optax makes."""
        params = jax.tree.map(lambda p: jnp.zeros_like(p) if isinstance(p, jax.ShapeDtypeStruct) else p, params)
        arrays = jax.tree.map_with_path(functools.partial(trees.inexact_array, "params"), params)
        adam = moments.initial_state(arrays, self.mu_dtype, self.nu_dtype)
        # The mask takes part in the state's structure alone, so it need not be evaluated.
        decay = optax.add_decayed_weights(self.weight_decay, None if self.mask is None else True)
        parts = {"weight_decay": decay, "learning_rate": optax.scale_by_learning_rate(self.learning_rate)}
        return adam, *(parts[name].init(params) for name in self._rates)

    def begin(self, grads: PyTree, state: PyTree, params: PyTree, output: Output, extra: ExtraArgs) -> PendingStep:
        applies = output is Output.PARAMS
        has_params = params is not None
        if not has_params and grads is not None and (applies or self.name == "adamw"):
            purpose = "for weight decay" if self.name == "adamw" else "to apply its step to"
            raise ValueError(f"{self.name} needs params, {purpose}, but got None.")
        trees.check_state(self.name, state, self._rates)
        adam, *schedules = state
        flat = trees.Flat.of(grads, params, adam, self.mask)
        leaves = flat.leaves
        request = self._request(leaves, applies)
        hyper = self._hyper(schedules)
        rounds_params = self._rounds_params(leaves, has_params)

        is_nonfinite = None
        if self._needs_norm:
            norm = step.measure(
                leaves,
                self.max_grad_norm,
                request=request,
                norm_axes=self.norm_axes,
                has_params=has_params,
                flag_nonfinite=self.skip_nonfinite,
            )
            leaves = [leaf._replace(grad=grad) for leaf, grad in zip(leaves, norm.grads, strict=True)]
            is_nonfinite = norm.is_nonfinite
            if norm.grad_scale is not None:
                hyper = hyper._replace(grad_scale=norm.grad_scale)

        def finish(skip: jax.Array | None) -> tuple[PyTree, PyTree]:
            variant = Variant(
                applies=applies,
                nesterov=self.nesterov,
                rounds_params=rounds_params and output is not Output.UNROUNDED_UPDATES,
                rounds_moments=self.stochastic_rounding,
                may_skip=skip is not None,
            )
            results, counts = step.advance(
                leaves,
                step.Counts(adam.count, schedules),
                hyper if skip is None else hyper._replace(skip=skip),
                request=request,
                infos=flat.infos,
                variant=variant,
            )
            new = flat.rebuild(results, applies)
            return new.output, (optax.ScaleByAdamState(counts.adam, new.mu, new.nu), *counts.schedules)

        return PendingStep(finish, skip=is_nonfinite, rounding_count=adam.count if rounds_params else None)

    def _rounds_params(self, leaves: Sequence[Leaf[jax.Array]], has_params: bool) -> bool:
        if not self.stochastic_rounding:
            return False
        if has_params:
            return any(is_half(leaf.param.dtype) for leaf in leaves)
        if any(map(self._seems_half, leaves)):
            warnings.warn(
                f"{self.name}'s update got no params, so it cannot round 16-bit parameters without bias, and "
                "optax.apply_updates will lose their small steps. Pass params, or set stochastic_rounding=False.",
                stacklevel=4,
            )
        return False

    def _seems_half(self, leaf: Leaf[jax.Array]) -> bool:
        """Whether a parameter that was not given has 16 bits. A default `nu` has its dtype, unless that is float16."""
        witness = leaf.nu if self.nu_dtype is None else leaf.grad
        return is_half(witness.dtype) or leaf.grad.dtype == jnp.float16

    def _hyper(self, schedules: Sequence[PyTree]) -> Hyper[Number]:
        """The scalars of a step that is neither clipped nor skipped."""
        states = dict(zip(self._rates, schedules, strict=True))

        def current(name: str, rate: Number | optax.Schedule) -> Number:
            if not callable(rate):
                return rate
            (count,) = jax.tree.leaves(states[name])
            return hyperparameters.scalar(f"the value of the {name} schedule", rate(count))

        first = hyperparameters.decay(self.b1)
        second = hyperparameters.decay(self.b2)
        return Hyper(
            learning_rate=current("learning_rate", self.learning_rate),
            weight_decay=current("weight_decay", self.weight_decay),
            eps=self.eps,
            eps_root=self.eps_root,
            b1=first.b,
            one_minus_b1=first.one_minus_b,
            log_b1=first.log_b,
            b2=second.b,
            one_minus_b2=second.one_minus_b,
            log_b2=second.log_b,
            grad_scale=1.0,
            skip=0.0,
        )

    def _request(self, leaves: Sequence[Leaf[jax.Array]], applies: bool) -> Request:
        name = f"{self.name}.{'step' if applies else 'update'}"
        request = Request.of(name, self.implementation, jax.tree.leaves(leaves))
        sizes = [meshes.least_shard(leaf.mu) for leaf in leaves if not checks.shape_limit(leaf.param.shape)]
        return request.slower(plan.slower(request.card, sizes, with_norm=self._needs_norm))
