"""Runs any plan on the kernel of its family."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_ops._conv import banded, direct, grouped, rolling
from pallas_ops._conv.banded.plan import BandedPlan
from pallas_ops._conv.direct.plan import DirectPlan
from pallas_ops._conv.family import Operands
from pallas_ops._conv.grouped.plan import GroupedPlan
from pallas_ops._conv.plan import Plan, Relaid
from pallas_ops._conv.rolling.plan import RollingPlan

# XLA is quick at fewer partial gradients, which it adds up in one thread, and at more, which it does in two steps.
_OWN_SUM_COUNTS = range(32, 4097)


def launch(plan: Plan, operands: Operands[jax.Array]) -> list[jax.Array]:
    """The target, the partial gradients, or both in that order: whichever the plan was chosen for."""
    match plan:
        case RollingPlan():
            return rolling.launch(plan, operands)
        case BandedPlan():
            return banded.launch(plan, operands)
        case GroupedPlan():
            return grouped.launch(plan, operands)
        case DirectPlan():
            return direct.launch(plan, operands)
        case Relaid():
            return _launch_relaid(plan, operands)


def sum_partials(partials: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Each copy's kernel gradient."""
    if partials.shape[1] not in _OWN_SUM_COUNTS:
        return partials.sum(1).astype(dtype)
    from pallas_ops._core.partials import totals

    return totals([partials], [dtype], name="conv_partials")[0]


def _launch_relaid(plan: Relaid, operands: Operands[jax.Array]) -> list[jax.Array]:
    source = jnp.moveaxis(operands.source, 2, -1)
    cotangent = None if operands.cotangent is None else jnp.moveaxis(operands.cotangent, 2, -1)
    results = launch(plan.inner, operands._replace(source=source, cotangent=cotangent))
    if operands.weights is None:
        return results  # Partial gradients are the same in either layout.
    target, *partials = results
    copies, batch, channels, *space = plan.conv.target_shape
    target = target.reshape(copies, batch, *space, channels)  # The kernel may have taken a row for a column.
    return [jnp.moveaxis(target, -1, 2), *partials]
