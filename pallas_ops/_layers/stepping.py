"""Whether an optimizer can update and apply in one pass."""

import optax

from pallas_ops._adamw.transformation import StepFunction, step_of
from pallas_ops._core.request import logger


def fused_step(caller: str, tx: optax.GradientTransformation) -> StepFunction | None:
    """`tx.step`, or None and a line in the log if there is none."""
    step = step_of(tx)
    if step is None:
        logger.info(
            "%s uses tx.update and optax.apply_updates: tx has no step. pallas_ops.adam and adamw have one, which "
            "pallas_ops.chain and pallas_ops.partition keep, and optax's own wrappers drop",
            caller,
        )
    return step
