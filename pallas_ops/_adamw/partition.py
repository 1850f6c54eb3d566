"""`optax.partition`, keeping each member's `step`."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping

import jax
import optax

from pallas_ops._adamw import transformation
from pallas_ops._adamw.transformation import ExtraArgs, Output, PendingStep, Stepper, Transformation
from pallas_ops._core import checks
from pallas_ops._core.trees import PyTree


def partition[Label: Hashable](
    transforms: Mapping[Label, optax.GradientTransformation],
    param_labels: PyTree | Callable[[PyTree], PyTree],
    *,
    mask_compatible_extra_args: bool = False,
) -> Transformation:
    """`optax.partition`, with its values and state tree, and a `step` that keeps each member's own.

    A step that a member's `skip_nonfinite` skips leaves every member's parameters and state as they were.

    Args:
      transforms: For each label, one of optax's transformations or ours. `optax.set_to_zero()` freezes its leaves,
        which may then be integers.
      param_labels: A pytree of labels that is a prefix of the parameters, or a function that returns one.
      mask_compatible_extra_args: Whether a member sees only its own leaves of each extra argument that has the
        gradients' structure.

    Returns:
      An `optax.GradientTransformationExtraArgs`. Its `step(grads, state, params) -> (params, state)` calls `step` for
      the members that have one, and applies the others' updates.

    Example:
      >>> import jax.numpy as jnp, optax, pallas_ops
      >>> members = {"trained": pallas_ops.adam(0.5), "frozen": optax.set_to_zero()}
      >>> tx = pallas_ops.partition(members, {"w": "trained", "codes": "frozen"})
      >>> params = {"w": jnp.ones(2), "codes": jnp.arange(2)}
      >>> params, state = tx.step({"w": jnp.array([3.0, -3.0]), "codes": None}, tx.init(params), params)
      >>> [round(float(w), 3) for w in params["w"]], params["codes"].tolist()
      ([0.5, 1.5], [0, 1])
    """
    if not isinstance(transforms, Mapping):
        raise TypeError(f"transforms must map each label to a transformation, but got {type(transforms).__name__}.")
    members: dict[Hashable, Stepper] = {
        label: transformation.as_member(f"transforms[{label!r}]", tx) for label, tx in transforms.items()
    }
    masks_extra_args = checks.flag("mask_compatible_extra_args", mask_compatible_extra_args)
    init = optax.partition(transforms, param_labels).init
    return Transformation(init, _Partition(members, param_labels, masks_extra_args).update)


@dataclasses.dataclass(frozen=True, eq=False)
class _Partition(Stepper):
    members: Mapping[Hashable, Stepper]
    param_labels: PyTree | Callable[[PyTree], PyTree]
    masks_extra_args: bool

    def begin(self, grads: PyTree, state: PyTree, params: PyTree, output: Output, extra: ExtraArgs) -> PendingStep:
        self._check_state(state)
        if params is None and grads is not None and output is Output.PARAMS:
            raise ValueError("partition needs params, to apply its step to, but got None.")
        # `init` labelled the parameters. Their gradients may have other dtypes, or be None.
        labels = self._labels(grads if params is None else params)

        def begin_member(label: Hashable) -> PendingStep:
            own_grads = _only(label, labels, "grads", grads)
            own_params = None if params is None else _only(label, labels, "params", params)
            own_extra = dict(extra)
            for name, value in extra.items():
                if self.masks_extra_args and _have_one_structure(value, grads):
                    own_extra[name] = _only(label, labels, name, value)
            own_state = state.inner_states[label].inner_state
            return self.members[label].begin(own_grads, own_state, own_params, output, own_extra)

        steps = {label: begin_member(label) for label in self.members}

        def finish(skip: jax.Array | None) -> tuple[PyTree, PyTree]:
            results = {}
            states = {}
            for label, pending in steps.items():
                results[label], new_state = pending.finish(skip)
                states[label] = optax.MaskedState(new_state)
            return _merged(labels, results), optax.PartitionState(states)

        skip = transformation.any_skips(steps.values())
        return PendingStep(finish, skip, transformation.first_rounding_count(steps.values()))

    def _labels(self, tree: PyTree) -> PyTree:
        labels = self.param_labels(tree) if callable(self.param_labels) else self.param_labels
        for label in jax.tree.leaves(labels):
            if label not in self.members:
                raise ValueError(f"param_labels holds {label!r}, but transforms has only {list(self.members)}.")
        return labels

    def _check_state(self, state: PyTree) -> None:
        if not isinstance(state, optax.PartitionState):
            raise ValueError(
                f"state must be what partition's init returned, but got {type(state).__name__}. "
                "The order of the arguments is grads, state, params."
            )
        if set(state.inner_states) != set(self.members):
            raise ValueError(
                f"state was made for the labels {list(state.inner_states)}, but transforms has {list(self.members)}."
            )


def _have_one_structure(*trees: PyTree) -> bool:
    return len(set(map(jax.tree.structure, trees))) == 1


def _only(label: Hashable, labels: PyTree, name: str, tree: PyTree) -> PyTree:
    """`tree`, with optax's empty node in place of whatever has another label."""
    try:
        return jax.tree.map(lambda own, subtree: subtree if own == label else optax.MaskedNode(), labels, tree)
    except ValueError as error:
        raise ValueError(f"param_labels must have the structure of {name}, or be a prefix of it. {error}") from None


def _merged(labels: PyTree, trees: Mapping[Hashable, PyTree]) -> PyTree:
    """The inverse of `_only`, given a tree for each label."""
    position = {label: number for number, label in enumerate(trees)}
    return jax.tree.map(lambda label, *subtrees: subtrees[position[label]], labels, *trees.values())
