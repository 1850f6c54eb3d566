"""The microseconds that a step takes, forward and backward together, as fitted on an H100."""

from pallas_ops._core.card import WARP, Card
from pallas_ops._core.integers import ceil_div
from pallas_ops._rnn.tiling import Layer, Plan


def teams_at_once(plan: Plan) -> int:
    card = plan.card
    return card.multiprocessors // plan.team if plan.through_l2 else card.resident_clusters(plan.team)


def kernels_us(plan: Plan) -> float:
    """Of a backward plan with teams, and its forward twin."""
    warps = plan.threads // WARP
    weights = warps * (0.0056 * plan.fragments * (1 + 0.6 * (plan.tiles - 1)) + 0.0175 * plan.cached)
    step = (weights + 2.4 * plan.through_l2) * (1.2 if plan.layer.scaled else 1)
    return ceil_div(plan.teams, teams_at_once(plan)) * step


def scan_us(card: Card, layer: Layer) -> float:
    """Its launches, reading the weights, the elementwise passes over the gates, and the two products."""
    gates, rows = layer.cell.gates * layer.hidden, layer.groups * layer.batch
    work = layer.groups * layer.hidden / 5e5 + rows * (2.1e-5 + layer.hidden / 1.5e8)
    return 17 + gates * work * layer.dtype.itemsize / 2 / card.size
