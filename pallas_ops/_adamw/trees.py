"""Takes gradients, parameters and state apart into leaves, checks them, and puts results back."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import KeyPath, PyTreeDef, keystr

from pallas_ops._adamw.hyperparameters import Number
from pallas_ops._adamw.rule import Leaf, LeafInfo, Results
from pallas_ops._core.checks import as_array
from pallas_ops._core.trees import PyTree

_NAMES = Leaf(grad="grads", param="params", mu="the state's mu", nu="the state's nu")


def is_none(node: object) -> bool:
    return node is None


def subtrees_at(prefix: PyTree, tree: PyTree) -> list[PyTree]:
    """What `tree` has in the place of each leaf, or None, of `prefix`."""
    return PyTreeDef.flatten_up_to(jax.tree.structure(prefix, is_leaf=is_none), tree)


def inexact_array(name: str, path: KeyPath, value: object) -> jax.Array:
    dtype = getattr(value, "dtype", None)
    if dtype != jax.dtypes.float0:  # which is an integer's gradient, and cannot become an array
        array = value if isinstance(value, jax.Array) else as_array(f"{name}{keystr(path)}", value)
        dtype = array.dtype
        if jnp.issubdtype(dtype, jnp.inexact):
            return array
    raise TypeError(f"{name}{keystr(path)} must have a floating-point dtype, but got {dtype}.")


def check_state(optimizer: str, state: PyTree, rates: Mapping[str, Number | optax.Schedule]) -> None:
    """`rates` has the arguments that may be schedules. Each has a part of the state, with a count if it is one."""
    has_size = isinstance(state, tuple | list) and len(state) == 1 + len(rates)
    if not (has_size and isinstance(state[0], optax.ScaleByAdamState)):
        raise ValueError(
            f"state must be what {optimizer}'s init returned, but got {type(state).__name__}. "
            "The order of the arguments is grads, state, params."
        )
    adam, *schedules = state
    for (name, rate), part in zip(rates.items(), schedules, strict=True):
        counts = jax.tree.leaves(part)
        if callable(rate) and len(counts) != 1:
            raise ValueError(f"{name} is a schedule, but state was made for a constant.")
        if not callable(rate) and counts:
            raise ValueError(f"{name} is a constant, but state was made for a schedule.")
    for count in jax.tree.leaves((adam.count, schedules)):
        if np.ndim(count):
            raise ValueError(
                f"state must hold scalar step counts, but has one of shape {np.shape(count)}. "
                "For a batch of states, call the optimizer under jax.vmap."
            )


def _decay_flags(mask: PyTree | Callable[[PyTree], PyTree], grads: PyTree) -> list[bool]:
    """Whether each gradient, None included, decays. As in optax, a callable pytree of bools is not a function."""
    if mask is None:
        mask = True
    elif callable(mask) and all(map(callable, jax.tree.leaves(mask))):
        mask = mask(grads)
    flags = jax.tree.leaves(mask, is_leaf=is_none)
    try:
        subtrees = subtrees_at(mask, grads)
    except ValueError as error:
        raise ValueError(f"mask must have the structure of params, or be a prefix of it. {error}") from None
    decays = []
    for flag, subtree in zip(flags, subtrees, strict=True):
        if isinstance(flag, jax.core.Tracer | str | bytes) or np.ndim(flag):
            raise ValueError(f"mask must hold one static bool for each leaf or subtree, but holds {flag!r}.")
        decays += [bool(flag)] * len(jax.tree.leaves(subtree, is_leaf=is_none))
    return decays


def _checked(path: KeyPath, values: Leaf[PyTree], names: Leaf[str]) -> Leaf[jax.Array]:
    param = inexact_array(names.param, path, values.param)  # first, because a bad parameter explains a bad gradient
    leaf = Leaf(
        grad=inexact_array(names.grad, path, values.grad),
        param=param,
        mu=inexact_array(names.mu, path, values.mu),
        nu=inexact_array(names.nu, path, values.nu),
    )
    for name, array in zip(names, leaf, strict=True):
        if array.shape != param.shape:
            raise ValueError(
                f"{name}{keystr(path)} must have the shape of {names.param}{keystr(path)}, {param.shape}, "
                f"but has {array.shape}."
            )
    for name, moment in ((names.mu, leaf.mu), (names.nu, leaf.nu)):
        if moment.dtype.itemsize < 2:
            raise TypeError(f"{name}{keystr(path)} must have at least 16 bits, but is {moment.dtype}. Cast it first.")
    if jnp.iscomplexobj(leaf.grad) and not (jnp.iscomplexobj(param) and jnp.iscomplexobj(leaf.mu)):
        raise TypeError(
            f"grads{keystr(path)} is {leaf.grad.dtype}, so its parameter and mu must be complex too, "
            f"but they are {param.dtype} and {leaf.mu.dtype}."
        )
    return leaf


@dataclasses.dataclass(frozen=True)
class Flat:
    """The leaves that have a gradient. Where it is None, the parameter and its moments stay as they are."""

    structure: PyTreeDef
    given: list[Leaf[PyTree]]  # with and without gradients. A gradient of None may stand for a whole subtree.
    leaves: list[Leaf[jax.Array]]
    infos: tuple[LeafInfo, ...]

    @classmethod
    def of(
        cls, grads: PyTree, params: PyTree, adam: optax.ScaleByAdamState, mask: PyTree | Callable[[PyTree], PyTree]
    ) -> Self:
        """With no `params`, the gradients stand in for their shapes and dtypes."""
        names = _NAMES
        if params is None:
            names = names._replace(param="grads")
            params = grads
        with_paths, structure = jax.tree.flatten_with_path(grads, is_leaf=is_none)
        paths = [path for path, _ in with_paths]

        def flatten(name: str, tree: PyTree) -> list[PyTree]:
            try:
                return subtrees_at(grads, tree)
            except ValueError as error:
                raise ValueError(f"grads and {name} must have the same tree structure. {error}") from None

        columns = map(flatten, names, Leaf(grads, params, adam.mu, adam.nu))
        given = [Leaf(*values) for values in zip(*columns, strict=True)]
        decays = _decay_flags(mask, grads)
        infos = tuple(LeafInfo(number, decays[number]) for number, leaf in enumerate(given) if leaf.grad is not None)
        leaves = [_checked(paths[info.number], given[info.number], names) for info in infos]
        return cls(structure, given, leaves, infos)

    def rebuild(self, results: Sequence[Results[jax.Array]], applies: bool) -> Results[PyTree]:
        """The trees that hold the results of `leaves`."""
        every = [Results[PyTree](leaf.param if applies else None, leaf.mu, leaf.nu) for leaf in self.given]
        for info, new in zip(self.infos, results, strict=True):
            every[info.number] = new
        return Results(
            output=jax.tree.unflatten(self.structure, [leaf.output for leaf in every]),
            mu=jax.tree.unflatten(self.structure, [leaf.mu for leaf in every]),
            nu=jax.tree.unflatten(self.structure, [leaf.nu for leaf in every]),
        )
