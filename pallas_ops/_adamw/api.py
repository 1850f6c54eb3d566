"""The public face of AdamW."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from pallas_ops._adamw import hyperparameters, plan, trees
from pallas_ops._adamw.rule import Hyper, Leaf, Variant
from pallas_ops._adamw.step import step
from pallas_ops._core import checks, meshes
from pallas_ops._core.options import Implementation, check_implementation
from pallas_ops._core.request import Request

_FLOAT16_NU = (
    "adamw is storing nu in float16, which cannot hold the squares of gradients below about 0.005 or above 255. "
    "Steps there stay near or below the learning rate, but are not Adam's. Pass nu_dtype=jnp.float32."
)


@dataclasses.dataclass(frozen=True, eq=False)
class _Optimizer:
    """The checked arguments of `adamw`."""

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

    def init(self, params: Any) -> Any:
        """The state before the first step: the tree that `optax.adamw` makes."""
        params = jax.tree.map(lambda p: jnp.zeros_like(p) if isinstance(p, jax.ShapeDtypeStruct) else p, params)
        arrays = jax.tree.map_with_path(functools.partial(trees.inexact_array, "params"), params)
        mu, nu = (optax.tree.zeros_like(arrays, dtype) for dtype in (self.mu_dtype, self.nu_dtype))
        if any(x.dtype == jnp.float16 for x in jax.tree.leaves(nu)):
            warnings.warn(_FLOAT16_NU, stacklevel=2)
        # The mask takes part in the state's structure alone, so it need not be evaluated.
        decay = optax.add_decayed_weights(self.weight_decay, None if self.mask is None else True)
        adam = optax.ScaleByAdamState(jnp.zeros((), jnp.int32), mu, nu)
        return adam, decay.init(params), optax.scale_by_learning_rate(self.learning_rate).init(params)

    def update(self, updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        """Turns gradients into updates for `optax.apply_updates`, and returns them with the new state."""
        return self._advance(updates, state, params, applies=False)

    def step(self, grads: Any, state: Any, params: Any, **extra_args: Any) -> tuple[Any, Any]:
        """Returns the new parameters and state. Both are updated in place if the enclosing `jit` donates them."""
        return self._advance(grads, state, params, applies=True)

    def _advance(self, grads: Any, state: Any, params: Any, *, applies: bool) -> tuple[Any, Any]:
        if params is None and grads is not None:
            raise ValueError("adamw needs params, for weight decay, but got None.")
        trees.check_state(state, (callable(self.weight_decay), callable(self.learning_rate)))
        adam, *schedules = state
        flat = trees.Flat.of(grads, params, adam, self.mask)
        results, (count, schedules) = step(
            flat.leaves,
            (adam.count, schedules),
            self._hyper(*schedules),
            self.max_grad_norm,
            labels=flat.labels,
            variant=Variant(applies, self.nesterov, self.stochastic_rounding, self.skip_nonfinite, self.norm_axes),
            request=self._request(flat.leaves, applies),
        )
        first, mu, nu = flat.rebuild(results, applies)
        return first, (optax.ScaleByAdamState(count, mu, nu), *schedules)

    def _hyper(self, decay_state: Any, rate_state: Any) -> Hyper:
        def current(name: str, value: Any, state: Any) -> Any:
            if not callable(value):
                return value
            return hyperparameters.scalar(f"the value of the {name} schedule", value(*jax.tree.leaves(state)))

        return Hyper(
            current("learning_rate", self.learning_rate, rate_state),
            current("weight_decay", self.weight_decay, decay_state),
            self.eps,
            self.eps_root,
            *hyperparameters.decay_terms(self.b1),
            *hyperparameters.decay_terms(self.b2),
        )

    def _request(self, leaves: list[Leaf], applies: bool) -> Request:
        request = Request.of("adamw.step" if applies else "adamw.update", self.implementation, jax.tree.leaves(leaves))
        sizes = [meshes.least_shard(leaf.mu) for leaf in leaves if not checks.shape_limit(leaf.param.shape)]
        with_norm = self.max_grad_norm is not None or self.skip_nonfinite
        return request.slower(plan.slower(request.card, sizes, with_norm=with_norm))


class AdamW(optax.GradientTransformationExtraArgs):
    """An optax transformation that can also apply its own updates."""

    @property
    def step(self) -> Callable[..., tuple[Any, Any]]:
        """`step(grads, state, params) -> (params, state)`."""
        # Found through `update`, so that it survives whatever copies the tuple, and goes if `update` is replaced.
        optimizer = getattr(self.update, "__self__", None)
        if not isinstance(optimizer, _Optimizer):
            raise AttributeError("this transformation has no step, because its update is no longer adamw's")
        return optimizer.step


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: jax.typing.ArrayLike = 0.9,
    b2: jax.typing.ArrayLike = 0.999,
    eps: jax.typing.ArrayLike = 1e-8,
    eps_root: jax.typing.ArrayLike = 0.0,
    mu_dtype: Any = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    nu_dtype: Any = None,
    stochastic_rounding: bool = False,
    max_grad_norm: jax.typing.ArrayLike | None = None,
    skip_nonfinite: bool = False,
    norm_axes: Hashable | Sequence[Hashable] | None = None,
    implementation: Implementation = None,
) -> AdamW:
    """`optax.adamw`, with a `step` method that updates all parameters and moments in one kernel.

    It has optax's values and state tree. Arithmetic is float32 whatever the storage (float64 for float64), and the
    state's dtypes never change.

    Args:
      learning_rate: A scalar, or a schedule of the step count.
      b1: The decay of the first moment, `mu`.
      b2: The decay of the second moment, `nu`.
      eps: Added to the square root of the bias-corrected `nu`.
      eps_root: Added under that square root.
      mu_dtype: The dtype of `mu`. By default, each parameter's.
      weight_decay: A scalar or a schedule. It is multiplied by the learning rate and the old parameter.
      mask: Which leaves decay: a pytree of bools that is a prefix of the parameters, or a function that returns one.
      nesterov: Whether to use Nesterov momentum.
      nu_dtype: The dtype of `nu`. By default, each parameter's.
      stochastic_rounding: Whether to round bfloat16 moments, and in `step` bfloat16 parameters, without bias.
      max_grad_norm: If given, gradients are first scaled down so that their global norm is at most this.
      skip_nonfinite: Whether a NaN or infinite gradient leaves the parameters and the whole state as they were.
      norm_axes: The `shard_map` or `pmap` axes over which those two reduce. `()` keeps each device to itself, as for
        gathered gradients or one seed a device. By default, the axes that each gradient is known to vary on.
      implementation: None for the fastest path, "mosaic" to insist on the kernels, or "xla" for plain JAX.

    Returns:
      An `optax.GradientTransformationExtraArgs` that also has `step(grads, state, params) -> (params, state)`.
      Donate `state` and `params` to the `jit` around `step`, or XLA has to copy them first.

    Example:
      >>> import jax.numpy as jnp, pallas_ops
      >>> tx = pallas_ops.adamw(0.5, weight_decay=0.0)
      >>> params = {"w": jnp.ones(2)}
      >>> params, state = tx.step({"w": jnp.array([3.0, -3.0])}, tx.init(params), params)
      >>> [round(float(w), 3) for w in params["w"]]
      [0.5, 1.5]
    """
    check_implementation(implementation)
    hyperparameters.require_full_precision("b2", b2)
    hyperparameters.require_full_precision("eps", eps)
    scalar, switch = hyperparameters.scalar, checks.flag
    optimizer = _Optimizer(
        learning_rate=learning_rate if callable(learning_rate) else scalar("learning_rate", learning_rate),
        b1=scalar("b1", b1, 0, below=1),
        b2=scalar("b2", b2, 0, below=1),
        eps=scalar("eps", eps, 0),
        eps_root=scalar("eps_root", eps_root, 0),
        mu_dtype=hyperparameters.moment_dtype("mu_dtype", mu_dtype),
        weight_decay=weight_decay if callable(weight_decay) else scalar("weight_decay", weight_decay),
        mask=mask,
        nesterov=switch("nesterov", nesterov),
        nu_dtype=hyperparameters.moment_dtype("nu_dtype", nu_dtype),
        stochastic_rounding=switch("stochastic_rounding", stochastic_rounding),
        max_grad_norm=None if max_grad_norm is None else scalar("max_grad_norm", max_grad_norm, 0),
        skip_nonfinite=switch("skip_nonfinite", skip_nonfinite),
        norm_axes=hyperparameters.axis_names("norm_axes", norm_axes),
        implementation=implementation,
    )
    return AdamW(optimizer.init, optimizer.update)
