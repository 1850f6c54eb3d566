"""`optax.chain`, keeping the last member's `step`."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
import optax

from pallas_ops._adamw import reference, transformation, trees
from pallas_ops._adamw.rule import is_half
from pallas_ops._adamw.transformation import ExtraArgs, Output, PendingStep, Stepper, Transformation
from pallas_ops._core.trees import PyTree


def chain(*transformations: optax.GradientTransformation) -> Transformation:
    """`optax.chain`, with its values and state tree. If the last member has `step`, so does the chain.

    A step that a member's `skip_nonfinite` skips leaves every member's state as it was. If other members follow `adam`
    or `adamw`, 16-bit parameters are rounded stochastically after the last of them.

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
    members = [transformation.as_member(f"transformations[{number}]", tx) for number, tx in enumerate(transformations)]
    return Transformation(optax.chain(*transformations).init, _Chain(members[:-1], members[-1]).update)


@dataclasses.dataclass(frozen=True, eq=False)
class _Chain(Stepper):
    leading: Sequence[Stepper]
    last: Stepper

    @property
    def has_step(self) -> bool:
        return self.last.has_step

    def begin(self, grads: PyTree, state: PyTree, params: PyTree, output: Output, extra: ExtraArgs) -> PendingStep:
        """The leading members run to their end, since the last one has to see their updates."""
        self._check_state(state)
        *leading_states, last_state = state
        steps = []
        new_leading_states = []
        updates = grads
        for member, member_state in zip(self.leading, leading_states, strict=True):
            pending = member.begin(updates, member_state, params, Output.UNROUNDED_UPDATES, extra)
            updates, new_state = pending.finish(pending.skip)
            steps.append(pending)
            new_leading_states.append(new_state)

        # A rounded update is mostly zero and now and then a whole ulp. Rescaling that would bias it, so the rounding
        # that a leading member left out is done after the last one.
        count = transformation.first_rounding_count(steps)
        rounds_at_the_end = count is not None and output is not Output.UNROUNDED_UPDATES
        last_output = Output.UNROUNDED_UPDATES if rounds_at_the_end else output
        last = self.last.begin(updates, last_state, params, last_output, extra)
        steps.append(last)

        def finish(skip: jax.Array | None) -> tuple[PyTree, PyTree]:
            result, new_last_state = last.finish(skip)
            if rounds_at_the_end:
                result = _rounded(result, params, count)
                if output is Output.PARAMS:
                    result = transformation.apply_updates(params, result)
            kept = transformation.unless_skipped(skip, leading_states, new_leading_states)
            return result, (*kept, new_last_state)

        return PendingStep(finish, transformation.any_skips(steps), transformation.first_rounding_count(steps))

    def _check_state(self, state: PyTree) -> None:
        length = len(self.leading) + 1
        if not (isinstance(state, tuple | list) and len(state) == length):
            size = f" of length {len(state)}" if isinstance(state, tuple | list) else ""
            raise ValueError(
                f"state must be what chain's init returned, a tuple of length {length}, but got "
                f"{type(state).__name__}{size}. The order of the arguments is grads, state, params."
            )


def _rounded(updates: PyTree, params: PyTree, count: jax.Array | None) -> PyTree:
    """The updates that take 16-bit parameters to their stochastically rounded sums with `updates`."""
    leaves, structure = jax.tree.flatten(updates, is_leaf=trees.is_none)
    for number, param in enumerate(trees.subtrees_at(updates, params)):
        if leaves[number] is not None and is_half(jax.typeof(param).dtype):
            leaves[number] = reference.round_update(leaves[number], param, count, np.uint32(number))
    return jax.tree.unflatten(structure, leaves)
