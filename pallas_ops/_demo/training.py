"""The training loop."""

import dataclasses
import time
from typing import Literal

import jax
import numpy as np
import optax
from tqdm import tqdm

import pallas_ops
from pallas_ops._demo import corpus, model

_BATCH = 32
_HELD_OUT_BATCH = 128
_REPORTS = 5


@dataclasses.dataclass(frozen=True)
class Run:
    params: model.Params
    held_out: dict[int, float]  # the loss after some numbers of steps
    step_seconds: float


class Trainer:
    """Compiles a training step. Two trainers with the same settings start alike and see the same batches."""

    def __init__(
        self, data: corpus.Corpus, *, hidden: int, steps: int, implementation: Literal["mosaic", "xla"] | None
    ) -> None:
        self.data = data
        self.steps = steps
        self.implementation = implementation
        self.rng = np.random.default_rng(0)
        schedule = optax.warmup_cosine_decay_schedule(1e-3, 1e-2, steps // 20, steps)
        tx = pallas_ops.adamw(schedule, weight_decay=0.05, max_grad_norm=1.0, implementation=implementation)

        def step(
            params: model.Params, state: optax.OptState, windows: jax.Array
        ) -> tuple[model.Params, optax.OptState]:
            return tx.step(jax.grad(self._loss)(params, windows), state, params)

        self.params = model.init(hidden, self.rng)
        self.state = jax.jit(tx.init)(self.params)
        held_out = corpus.windows(data.held_out, _HELD_OUT_BATCH, self.rng)
        self.step = jax.jit(step, donate_argnums=(0, 1)).lower(self.params, self.state, held_out[:_BATCH]).compile()
        self.held_out_loss = jax.jit(lambda params: self._loss(params, held_out))

    def _loss(self, params: model.Params, windows: jax.typing.ArrayLike) -> jax.Array:
        with pallas_ops.options(implementation=self.implementation):
            return model.loss(params, windows)

    def train(self, label: str) -> Run:
        curve = {0: float(self.held_out_loss(self.params))}
        seconds = 0.0
        done = 0
        with tqdm(total=self.steps, desc=label, unit="step", mininterval=0.5) as progress:
            for report in range(1, _REPORTS + 1):
                until = self.steps * report // _REPORTS
                start = time.perf_counter()
                for _ in range(done, until):
                    self._take_step()
                    progress.update()
                jax.block_until_ready(self.params)
                seconds += time.perf_counter() - start
                done = until
                curve[done] = float(self.held_out_loss(self.params))
                progress.set_postfix_str(f"held-out loss {curve[done]:.3f}")
        return Run(self.params, curve, seconds / self.steps)

    def _take_step(self) -> None:
        windows = corpus.windows(self.data.train, _BATCH, self.rng)
        self.params, self.state = self.step(self.params, self.state, windows)
        if jax.default_backend() == "cpu":  # A CPU would queue steps far ahead of the bar. A GPU must be kept fed.
            jax.block_until_ready(self.params)
