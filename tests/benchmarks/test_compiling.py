"""Which compiles wait for the GPU, and what they count as their time."""

import contextlib
import time

import jax
import jax.numpy as jnp
import pytest

import pallas_ops
from benchmarks import compiling, timing
from tests.support import offline

X = jax.ShapeDtypeStruct((2, 8, 8, 64), jnp.float32)


@pytest.fixture
def waits(monkeypatch):
    """A list that grows each time the lock is taken, which takes 1,000 s by the clock."""
    taken, clock = [], time.perf_counter

    def lock():
        taken.append(1000)
        return contextlib.nullcontext(1000)

    monkeypatch.setattr(compiling, "gpu_lock", lock)
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(taken))
    return taken


@pytest.mark.parametrize("tuned", [True, False])
def test_only_autotuning_waits_and_the_wait_is_no_compile_time(waits, tuned):
    assert 0 < timing.Program.compile(jnp.negative, [X], tuned=tuned).compile_seconds < 1000
    assert len(waits) == tuned


@pytest.mark.lowering
@pytest.mark.parametrize("with_fusion", [True, False])
def test_a_program_of_kernels_alone_does_not_wait(waits, with_fusion):
    def pool(x):
        return pallas_ops.adaptive_avg_pool2d(jnp.sin(x) if with_fusion else x, (3, 3), implementation="mosaic")

    x = X.update(sharding=jax.sharding.SingleDeviceSharding(offline.gpus()[0]))
    compiled, _ = compiling.tuned(offline.lower(pool, x))
    assert offline.kernel_count(compiled) == 1 and len(waits) == with_fusion
