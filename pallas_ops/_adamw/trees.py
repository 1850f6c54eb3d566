"""Takes gradients, parameters and state apart into leaves, checks them, and puts results back."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from pallas_ops._adamw.rule import Label, Leaf
from pallas_ops._core.checks import as_array

_NAMES = Leaf("grads", "params", "the state's mu", "the state's nu")


def _is_none(x: Any) -> bool:
    return x is None


def inexact_array(name: str, path: Any, value: Any) -> jax.Array:
    dtype = getattr(value, "dtype", None)
    if dtype != jax.dtypes.float0:
        value = value if isinstance(value, jax.Array) else as_array(f"{name}{jax.tree_util.keystr(path)}", value)
        if jnp.issubdtype(dtype := value.dtype, jnp.inexact):
            return value
    raise TypeError(f"{name}{jax.tree_util.keystr(path)} must have a floating-point dtype, but got {dtype}.")


def check_state(optimizer: str, state: Any, rates: dict[str, Any]) -> None:
    """`rates` has the arguments that may be schedules. Each has a part of the state, with a count if it is one."""
    has_size = isinstance(state, tuple | list) and len(state) == 1 + len(rates)
    if not (has_size and isinstance(state[0], optax.ScaleByAdamState)):
        raise ValueError(
            f"state must be what {optimizer}'s init returned, but got {type(state).__name__}. "
            "The order of the arguments is grads, state, params."
        )
    for (name, rate), part in zip(rates.items(), state[1:], strict=True):
        if len(jax.tree.leaves(part)) != (is_schedule := callable(rate)):
            kinds = ("a constant", "a schedule")
            raise ValueError(f"{name} is {kinds[is_schedule]}, but state was made for {kinds[not is_schedule]}.")
    for count in jax.tree.leaves((state[0].count, state[1:])):
        if np.ndim(count):
            raise ValueError(
                f"state must hold scalar step counts, but has one of shape {np.shape(count)}. "
                "For a batch of states, call the optimizer under jax.vmap."
            )


def _decay_flags(mask: Any, grads: Any, count: int) -> list[Any]:
    """Whether each gradient, None included, decays. As in optax, a callable pytree of bools is not a function."""
    if mask is None:
        return [True] * count
    if callable(mask) and all(map(callable, jax.tree.leaves(mask))):
        mask = mask(grads)
    tree: Any
    flags, tree = jax.tree.flatten(mask, is_leaf=_is_none)
    try:
        subtrees = tree.flatten_up_to(grads)
    except ValueError as error:
        raise ValueError(f"mask must have the structure of params, or be a prefix of it. {error}") from None
    for flag in flags:
        if isinstance(flag, jax.core.Tracer | str | bytes) or np.ndim(flag):
            raise ValueError(f"mask must hold one static bool for each leaf or subtree, but holds {flag!r}.")
    return [flag for flag, sub in zip(flags, subtrees, strict=True) for _ in jax.tree.leaves(sub, is_leaf=_is_none)]


def _checked(path: Any, values: Leaf, names: Leaf) -> Leaf:
    param = inexact_array(names.param, path, values.param)  # first, because a bad parameter explains a bad gradient
    leaf = Leaf(*(inexact_array(name, path, x) for name, x in zip(names, values._replace(param=param), strict=True)))
    for name, x in zip(names, leaf, strict=True):
        if x.shape != param.shape:
            where = jax.tree_util.keystr(path)
            raise ValueError(
                f"{name}{where} must have the shape of {names.param}{where}, {param.shape}, but has {x.shape}."
            )
    if jnp.iscomplexobj(leaf.grad) and not (jnp.iscomplexobj(param) and jnp.iscomplexobj(leaf.mu)):
        raise TypeError(
            f"grads{jax.tree_util.keystr(path)} is {leaf.grad.dtype}, so its parameter and mu must be complex too, "
            f"but they are {param.dtype} and {leaf.mu.dtype}."
        )
    return leaf


@dataclasses.dataclass(frozen=True)
class Flat:
    """The leaves that have a gradient. Where it is None, the parameter and its moments stay as they are."""

    tree: Any
    every: list[Leaf]  # with and without gradients
    leaves: list[Leaf]
    labels: tuple[Label, ...]

    @classmethod
    def of(cls, grads: Any, params: Any, adam: optax.ScaleByAdamState, mask: Any) -> "Flat":
        """With no `params`, the gradients stand in for their shapes and dtypes."""
        names, params = (_NAMES._replace(param="grads"), grads) if params is None else (_NAMES, params)
        tree: Any
        with_paths, tree = jax.tree.flatten_with_path(grads, is_leaf=_is_none)
        columns = [[grad for _, grad in with_paths]]
        for name, other in zip(names[1:], (params, adam.mu, adam.nu), strict=True):
            try:
                columns.append(tree.flatten_up_to(other))
            except ValueError as error:
                raise ValueError(f"grads and {name} must have the same tree structure. {error}") from None
        every = list(map(Leaf._make, zip(*columns, strict=True)))
        flags = _decay_flags(mask, grads, len(every))
        labels = tuple(Label(i, bool(flags[i])) for i, leaf in enumerate(every) if leaf.grad is not None)
        return cls(tree, every, [_checked(with_paths[i][0], every[i], names) for i, _ in labels], labels)

    def rebuild(self, results: Sequence[Sequence[jax.Array]], applies: bool) -> list[Any]:
        """The trees of parameters (or updates), `mu` and `nu`."""
        rows: list[Sequence[Any]] = [(leaf.param if applies else None, leaf.mu, leaf.nu) for leaf in self.every]
        for label, new in zip(self.labels, results, strict=True):
            rows[label.number] = new
        return [self.tree.unflatten([row[column] for row in rows]) for column in range(3)]
