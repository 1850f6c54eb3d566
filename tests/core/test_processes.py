"""Programs under Auto axes, in more than one process: the compilation cache, and `jax.distributed`."""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import offline

ROOT = Path(__file__).parents[2]

COMPILE = """
import json, os, sys
import jax, pallas_ops, tests.conftest
from tests.support import offline

jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
x, kernel = (jax.ShapeDtypeStruct(shape, "float32") for shape in [(8, 9, 9, 64), (3, 3, 8, 64)])
mesh = jax.sharding.Mesh(offline.gpus(), ("d",))
shardings = [jax.NamedSharding(mesh, spec) for spec in (jax.P("d"), jax.P())]

def compile(card="H100", **settings):
    # With no GPU, an entry cannot be loaded. A program that adds none has found its own.
    before = os.listdir("cache")
    conv = lambda x, kernel: pallas_ops.conv2d(x, kernel, feature_group_count=8, implementation="mosaic", **settings)
    with pallas_ops.options(card=card):
        compiled = offline.lower(conv, x, kernel, in_shardings=shardings).compile()
    assert offline.kernel_count(compiled) == 1
    return int(os.listdir("cache") == before)

variants = [{}, {"padding": ((2, 0), (0, 2))}, {"precision": "highest"}, {"card": "B200"}]
print(json.dumps([compile(**variant) for variant in variants[: int(sys.argv[1])]]))
"""

TRAIN = """
import hashlib, json, sys
import jax, numpy as np
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1])
import pallas_ops
from tests.support import interpreter
from tests.support.ops import OPS, X, gradients

interpreter.install()
tx, weights = pallas_ops.adamw(0.1, eps_root=1.0, max_grad_norm=1.0), [OPS[name][1] for name in ("depthwise", "gru")]

def step(x, weights):
    _, (_, grads) = gradients(lambda x, w: OPS["gru"][0](OPS["depthwise"][0](x, w[0]), w[1]))(x, weights)
    return tx.step(grads, tx.init(weights), weights)[0]

mesh = jax.sharding.Mesh(jax.devices(), ("d",))
x = jax.make_array_from_callback(X.shape, jax.NamedSharding(mesh, jax.P("d")), X.__getitem__)
with interpreter.as_gpu():
    lowered = jax.jit(step, out_shardings=jax.NamedSharding(mesh, jax.P())).lower(x, weights)
    got = lowered.compile()(x, weights)
error = max(float(np.abs(np.asarray(a) - np.asarray(b)).max()) for a, b in zip(got, jax.jit(step)(X, weights)))
print(json.dumps([hashlib.sha256(lowered.as_text().encode()).hexdigest(), error, sorted({*interpreter.launches})]))
"""


def start(program, *args, cwd=ROOT, **env):
    command, env = [sys.executable, "-c", program, *map(str, args)], os.environ | {"JAX_PLATFORMS": "cpu"} | env
    return subprocess.Popen(command, cwd=cwd, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def result(process):
    try:
        output, errors = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return json.loads(output.splitlines()[-1])


@pytest.mark.lowering
def test_the_cache_hits_only_for_the_same_kernel(tmp_path):
    offline.gpus()
    for folder in ("pallas_ops", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)

    (tmp_path / "cache").mkdir()

    def hits(*args):
        return result(start(COMPILE, *args, cwd=tmp_path, JAX_COMPILATION_CACHE_DIR=str(tmp_path / "cache")))

    assert hits(1) == [0]
    assert hits(4) == [1, 0, 0, 0]
    with (tmp_path / "pallas_ops/_conv/grouped/convolve.py").open("a") as source:
        source.write("# A change.\n")
    assert hits(1) == [0]


@pytest.mark.slow
def test_two_processes_lower_one_program_and_train_together():
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    digests, errors, kernels = zip(*map(result, [start(TRAIN, address, number) for number in range(2)]), strict=True)
    assert digests[0] == digests[1] and np.max(errors) < 1e-4
    assert all({"conv_rolling", "gru_forward", "gru_backward", "adamw_step"} <= {*own} for own in kernels)


ONE_SHARD = """
import json, jax, numpy as np
jax.config.update("mock_num_gpu_processes", 4)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
import pallas_ops
from tests.support import offline
from tests.support.accuracy import relative_error
from tests.support.data import normal
from tests.support.ops import OPS

events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rsplit("/")[-1]))
X, tx = normal((16, 4, 8, 4)), pallas_ops.adamw(0.1, eps_root=1.0)

def step(x):
    y, pull_back = jax.vjp(lambda x: [OPS[name][0](x, OPS[name][1]) for name in ("gru", "depthwise", "pool")], x)
    return *y, tx.step(pull_back(y)[0], tx.init(x), x)[0]

sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ("d",)), jax.P("d"))
x = jax.make_array_from_callback(X.shape, sharding, X.__getitem__)
compiled = jax.jit(step, out_shardings=sharding).lower(x).compile()
hit, got = "cache_hits" in events, [y.addressable_data(0) for y in compiled(x)]
with pallas_ops.options(implementation="xla"):
    want = jax.jit(step)(X[:4])
print(json.dumps([jax.device_count(), offline.kernel_count(compiled), max(map(relative_error, got, want)), hit]))
"""


@pytest.mark.gpu
def test_one_shard_of_four_and_then_again_from_the_cache(tmp_path):
    """XLA fakes the other processes and the collectives, and these results need none."""
    env = {"JAX_PLATFORMS": "cuda", "CUDA_VISIBLE_DEVICES": "0", "XLA_FLAGS": "--xla_gpu_shard_autotuning=false"}
    for is_cached in (False, True):
        devices, kernels, error, hit = result(start(ONE_SHARD, JAX_COMPILATION_CACHE_DIR=str(tmp_path), **env))
        assert (devices, hit) == (4, is_cached) and kernels >= 7 and error < 4e-3
