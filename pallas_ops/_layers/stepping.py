"""Whether an optimizer can update and apply in one pass."""

from collections.abc import Callable
from typing import Any

from pallas_ops._core.request import logger


def fused_step(caller: str, tx: Any) -> Callable[..., tuple[Any, Any]] | None:
    """`tx.step`, or None and a line in the log if there is none."""
    if callable(step := getattr(tx, "step", None)):
        return step
    logger.info(
        "%s uses tx.update and optax.apply_updates: tx has no step. pallas_ops.adam and adamw have one, which "
        "pallas_ops.chain keeps, and wrappers such as optax.chain and optax.inject_hyperparams drop",
        caller,
    )
    return None
