"""What an op sees while it plans, and how it says which parts of its work run on a kernel."""

import dataclasses
from collections.abc import Sequence

from pallas_ops._core.card import Card, Needs
from pallas_ops._core.meshes import Split
from pallas_ops._core.record import Decision
from pallas_ops._core.request import Request
from pallas_ops._core.trees import ArrayType


@dataclasses.dataclass
class Planner:
    """Collects a decision for each *part* of a job: work that takes one path as a whole, such as one gradient."""

    request: Request
    split: Split  # the mesh axes that divide each label
    operands: Sequence[ArrayType]  # as `explain` shows them
    idle: frozenset[int]  # the outputs that nothing reads or, in a backward pass, whose cotangents are known zeros
    decisions: list[Decision] = dataclasses.field(default_factory=list)

    @property
    def card(self) -> Card:
        return self.request.card

    @property
    def has_kernels(self) -> bool:
        return any(decision.path == "mosaic" for decision in self.decisions)

    def take[Plan](self, part: str, plan: Plan) -> Plan:
        """Gives a part to a kernel. The plan has `needs`, if it asks anything of the card."""
        self._check_fit(getattr(plan, "needs", Needs()))
        self.decisions.append(self.request.decision(part, self.operands, plan))
        return plan

    def take_unless[Plan](self, slower: str | None, part: str, plan: Plan) -> Plan | None:
        """The same, or None if there is a reason why XLA is faster and the caller has not insisted."""
        if slower and not self.request.strict:
            self.leave(part, slower)
            return None
        return self.take(part, plan)

    def leave(self, part: str, reason: str) -> None:
        """Gives a part to XLA, even under "mosaic"."""
        self.decisions.append(self.request.without_kernels(reason).decision(part, self.operands))

    def _check_fit(self, needs: Needs) -> None:
        request = self.request
        assert not request.card.lacks(needs), request.card.lacks(needs)
        if request.at_hand and (lacking := request.at_hand.lacks(needs)):
            raise ValueError(
                f"{request.op} was planned for card={request.card.name!r}, which {request.at_hand.name} cannot run: "
                f"it needs {lacking}. To lower or export for a larger card than this one, set JAX_PLATFORMS=cpu."
            )
