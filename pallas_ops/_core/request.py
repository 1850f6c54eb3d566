"""What a caller asked for, and on which card. It is settled once, at the call, and is in every cache key after that."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import jax

from pallas_ops._core import devices, options, record, trial
from pallas_ops._core.card import CARDS, H100, Card

logger = logging.getLogger("pallas_ops")


@dataclasses.dataclass(frozen=True)
class Request:
    op: str  # its public name
    strict: bool  # whether to raise where the kernels cannot run
    card: Card  # to plan for
    is_named: bool  # whether `options` chose that card
    at_hand: Card | None  # the GPU that is there
    site: record.Site | None  # under `explain`
    reason: str | None = None  # why the call takes XLA, once that is decided

    @classmethod
    def of(cls, op: str, implementation: options.Implementation, arrays: Sequence[Any]) -> "Request":
        options.check_implementation(implementation)
        given, device = options.current.value, devices.device_of(arrays)
        implementation, unfit = implementation or given.implementation, devices.obstacle(device)
        at_hand = None if unfit else devices.card_of(device)
        card = CARDS[given.card] if given.card else at_hand or H100
        site = given.record and given.record.new_site(op)
        request = cls(op, implementation == "mosaic", card, bool(given.card), at_hand, site)
        if implementation == "xla":
            return request.slower('implementation="xla" was asked for')
        if unfit:
            # A machine with no GPU may still trace and lower for one. Lowering refuses its own devices.
            no_gpu = device is not None and device.platform != "gpu"
            only_plans = bool(site or no_gpu) if request.is_named else request.strict and no_gpu
            return request if only_plans else request.limited(unfit)
        if at_hand and not (at_hand.has_run or request.strict or trial.passes(device, at_hand)):
            return request.slower(f"a trial launch failed on {at_hand.name}")
        return request

    def limited(self, reason: str | None) -> "Request":
        """After learning why the kernels cannot serve the call, if they cannot."""
        if reason and self.strict and not self.reason:
            raise NotImplementedError(f'{self.op} cannot run with implementation="mosaic": {reason}.')
        return self.without_kernels(reason)

    def slower(self, reason: str | None) -> "Request":
        """After learning why XLA is the better path, if it is."""
        return self if self.strict else self.without_kernels(reason)

    def without_kernels(self, reason: str | None) -> "Request":
        """For what takes XLA even under "mosaic", such as an empty array."""
        return dataclasses.replace(self, reason=reason) if reason and not self.reason else self

    def decision(self, part: str, types: Sequence[Any], plan: Any = None) -> record.Decision:
        """Logs and returns the path of a part of the call, or with an empty `part` of all of it. It must be final."""
        reason = self.reason or f"they are the fastest path on {self.card.name}"
        if self.strict and not self.reason:
            reason = 'implementation="mosaic" was asked for'
        subject = f"{self.op} ({part})" if part else self.op
        logger.info("%s runs on %s: %s", subject, "XLA" if self.reason else "Mosaic GPU kernels", reason)
        shapes = tuple((t.shape, t.dtype) for t in types)
        return record.Decision(part, "xla" if self.reason else "mosaic", reason, shapes, plan)

    def on_xla[T](self, operands: Sequence[Any], results: T, part: str = "") -> T:
        """Passes on the results of a call that was traced as plain JAX, and tells the log and `explain` so."""
        decision = self.decision(part, operands)
        return jax.tree.map(lambda y: record.mark(y, self.site, decision), results) if self.site else results
