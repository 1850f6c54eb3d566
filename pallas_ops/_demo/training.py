"""The training loop."""

import dataclasses
import time
from typing import Any

import jax
import numpy as np
import optax
from tqdm import tqdm

import pallas_ops
from pallas_ops._demo import corpus, model

_BATCH, _HELD_OUT_BATCH = 32, 128
_REPORTS = 5


@dataclasses.dataclass(frozen=True)
class Run:
    params: model.Params
    held_out: dict[int, float]  # the loss after some numbers of steps
    step_seconds: float


class Trainer:
    """Compiles a training step. Two trainers with the same settings start alike and see the same batches."""

    def __init__(self, data: corpus.Corpus, *, hidden: int, steps: int, implementation: Any) -> None:
        self.data, self.steps, self.rng = data, steps, np.random.default_rng(0)
        schedule = optax.warmup_cosine_decay_schedule(1e-3, 1e-2, steps // 20, steps)
        tx = pallas_ops.adamw(schedule, weight_decay=0.05, max_grad_norm=1.0, implementation=implementation)

        def step(params: model.Params, state: Any, windows: jax.Array) -> Any:
            return tx.step(jax.grad(model.loss)(params, windows, implementation), state, params)

        self.params = jax.device_put(model.init(hidden, self.rng))
        self.state = jax.jit(tx.init)(self.params)
        self.held_out = corpus.windows(data.held_out, _HELD_OUT_BATCH, self.rng)
        self.step = (
            jax.jit(step, donate_argnums=(0, 1)).lower(self.params, self.state, self.held_out[:_BATCH]).compile()
        )
        self.loss = jax.jit(lambda params: model.loss(params, self.held_out, implementation))

    def train(self, label: str) -> Run:
        curve, seconds, done = {0: float(self.loss(self.params))}, 0.0, 0
        with tqdm(total=self.steps, desc=label, unit="step", mininterval=0.5) as progress:
            for report in range(1, _REPORTS + 1):
                start, until = time.perf_counter(), self.steps * report // _REPORTS
                for _ in range(done, until):
                    windows = corpus.windows(self.data.train, _BATCH, self.rng)
                    updated = self.step(self.params, self.state, windows)
                    # A CPU would queue steps far ahead of the bar. A GPU must be kept fed.
                    self.params, self.state = jax.block_until_ready(updated) if _on_cpu() else updated
                    progress.update()
                jax.block_until_ready(self.params)
                seconds, done = seconds + time.perf_counter() - start, until
                curve[done] = float(self.loss(self.params))
                progress.set_postfix_str(f"held-out loss {curve[done]:.3f}")
        return Run(self.params, curve, seconds / self.steps)


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"
