"""Lanes on several devices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pallas_ops
from benchmarks.suites._steps import selective_step
from tests.scan.oracle import in_float64, lax_scan, scan
from tests.support import offline
from tests.support.accuracy import EXACT_FLOAT32, assert_close
from tests.support.data import normal

P = jax.P
AXIS_TYPES = [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit]
# Every channel reads B and C, so their gradients are sums over the shards.
SPECS = P("d"), P(None, "d"), (P(None, None, "d"), P(None, None, "d"), P(), P())


def arguments(time, channels):
    xs = tuple(normal((time, 2, width), seed=seed) for seed, width in enumerate((channels, channels, 4, 4)))
    return normal((channels, 4)), normal((2, channels, 4)), xs


def selective(scan):
    return lambda a, h, xs: scan(lambda h, x: selective_step(a, h, x), h, xs)


@pytest.mark.parametrize("way", [*AXIS_TYPES, "shard_map"], ids=str)
def test_the_gradient_of_an_input_that_sharded_lanes_share(way):
    args = arguments(5, 8)
    axis_type = way if way in AXIS_TYPES else AXIS_TYPES[1]
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("d",), axis_types=(axis_type,))
    function = selective(scan)
    if way == "shard_map":
        function = jax.shard_map(function, in_specs=SPECS, out_specs=(SPECS[1], SPECS[2][0]))

    def passes(function):
        return jax.value_and_grad(lambda *args: sum(jnp.sin(y).sum() for y in function(*args)), (0, 1, 2))

    with jax.set_mesh(mesh):
        got = jax.jit(passes(function))(*jax.device_put(args, SPECS))
    assert_close(got, in_float64(passes(selective(lax_scan)), *args), EXACT_FLOAT32)


def test_optax_ctc_in_shard_map():
    labels = np.int32([[1, 2, 2], [3, 1, 0]] * 2)

    def loss(logits, labels):
        return optax.ctc_loss(logits, jnp.zeros_like(logits[..., 0]), labels, (labels == 0).astype(logits.dtype))

    def passes(loss):
        return jax.value_and_grad(lambda logits: loss(logits, labels).sum())

    logits = normal((4, 7, 4))
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("d",))
    sharded = jax.shard_map(loss, mesh=mesh, in_specs=P("d"), out_specs=P("d"), check_vma=False)
    with jax.numpy_rank_promotion("allow"), pallas_ops.options(implementation="mosaic"):
        ours = jax.jit(passes(pallas_ops.accelerate(sharded)))
        assert "stablehlo.while" not in ours.lower(logits).as_text()
        assert_close(
            ours(jax.device_put(logits, jax.NamedSharding(mesh, P()))), in_float64(passes(loss), logits), EXACT_FLOAT32
        )


@pytest.mark.lowering
@pytest.mark.parametrize("axis_type", AXIS_TYPES, ids=str)
def test_sharded_lanes_exchange_only_those_sums(axis_type):
    function = jax.grad(lambda *args: jnp.sin(selective(scan)(*args)[1]).sum(), (0, 1, 2))
    compiled = offline.compile_for(function, *arguments(64, 512), specs=SPECS, axis_type=axis_type)
    assert (offline.kernel_count(compiled), set(offline.collectives(compiled))) == (2, {"all-reduce"})
