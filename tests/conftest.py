import fcntl
import gc
import os
import shutil
import types

if not shutil.which("nvidia-smi"):
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    # Programs here are tiny and run once, so optimising them takes longer than it saves.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true")
# Several workers share one GPU, so each takes memory as it needs it and gives it back.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_PYTHON_CLIENT_ALLOCATOR", "platform")
# Each worker has a core. With a thread for every core in each, NumPy's small float64 products are many times slower.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import hypothesis
import jax
import pytest

from pallas_ops._core import devices, trial
from tests.support import interpreter

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
interpreter.install()
gc.set_threshold(100_000)  # Tracing makes millions of objects that JAX keeps.

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=10, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and devices.obstacle(jax.local_devices()[0]):
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def most_of_the_memory():
    """Lets one worker at a time run a test with huge arrays."""
    with open(__file__) as shared:
        fcntl.flock(shared, fcntl.LOCK_EX)
        yield


@pytest.fixture
def plug_in(monkeypatch):
    """Makes a described device the one that is there."""

    def plug(found, passes=True):
        monkeypatch.setattr(devices, "device_of", lambda arrays: found)
        monkeypatch.setattr(devices, "jax", types.SimpleNamespace(local_devices=lambda: [found]))
        monkeypatch.setattr(devices, "ask_driver", lambda device, attribute: device.driver[attribute])
        monkeypatch.setattr(trial, "passes", lambda *_: passes)

    return plug
