"""The GRU's kernels under JAX's transforms, against the same program on the XLA path."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import pallas_ops
from tests.rnn import oracle
from tests.support import interpreter, offline
from tests.support.accuracy import BOUNDS, assert_close

ARGS, MASKS, _ = oracle.problem(8, 3, 4, features=4, lengths=True, resets=True)
DATA = {name: ARGS.pop(name) for name in ("x", "initial_carry")} | MASKS
FLOATS = {name: DATA[name] for name in ("x", "initial_carry")}
SEEDS = jax.tree.map(lambda w: np.stack([w, -0.5 * w]), ARGS)
BOTH = ["gru_forward", "gru_rescaled", "gru_backward"]


def loss(f):
    return lambda data, weights: sum(jnp.sum(jnp.sin(y)) for y in f(data, weights))


def grad(f):
    def gradients(data, weights):
        floats = {name: data[name] for name in FLOATS}
        return jax.grad(lambda floats, weights: loss(f)(data | floats, weights), (0, 1))(floats, weights)

    return gradients


def stacked(f):
    def step(data, weights):
        carry, outputs = f(data, weights)
        return data | {"x": outputs}, carry

    return lambda data, weights: lax.scan(step, data, weights)[1:]


def penalty(f):
    return grad(lambda data, weights: jax.tree.leaves(grad(f)(data, weights)))


def hessian_product(f):
    return lambda data, weights: jax.jvp(functools.partial(grad(f), data), (weights,), (weights,))


def per_shard(f):
    return jax.shard_map(f, in_specs=(P("d"), P()), out_specs=P("d"))


def layer(implementation):
    return lambda data, weights: pallas_ops.gru(**data, **weights, implementation=implementation)


@pytest.mark.parametrize(
    ("transform", "weights", "launches"),
    [
        pytest.param(lambda f: f, ARGS, ["gru_forward", "gru_rescaled"], id="plain"),
        pytest.param(lambda f: grad(jax.vmap(f, (0, None))), ARGS, BOTH, id="grad of vmap"),
        pytest.param(lambda f: jax.vmap(grad(f), (0, None)), ARGS, BOTH, id="per-example gradients"),
        pytest.param(lambda f: jax.vmap(grad(f), (None, 0)), SEEDS, BOTH, id="seeds"),
        pytest.param(lambda f: grad(jax.vmap(jax.vmap(f, (None, 0)), (0, None))), SEEDS, BOTH, id="nested vmaps"),
        pytest.param(lambda f: grad(stacked(jax.checkpoint(f))), SEEDS, None, id="scan of checkpoint"),
        pytest.param(penalty, ARGS, None, id="grad of grad"),
        pytest.param(hessian_product, ARGS, None, id="jvp of grad"),
    ],
)
@pytest.mark.slow
def test_transform(transform, weights, launches):
    interpreter.launches.clear()
    got, want = (jax.jit(transform(layer(path)))(DATA, weights) for path in ("mosaic", "xla"))
    assert_close(got, want, BOUNDS["float32"])
    assert interpreter.launches == launches or (launches is None and interpreter.launches)


def test_eager_gradients():
    assert_close(grad(layer("mosaic"))(DATA, ARGS), grad(layer("xla"))(DATA, ARGS), BOUNDS["float32"])


@pytest.mark.parametrize("implementation", ["mosaic", "xla"])
@pytest.mark.parametrize(
    ("axis_type", "transform", "sharded"),
    [
        pytest.param("Explicit", grad, ("x", "kernel", "recurrent_kernel"), id="Explicit"),
        pytest.param("Auto", lambda f: grad(per_shard(f)), tuple(DATA), id="shard_map"),
    ],
)
@pytest.mark.slow
def test_four_devices(implementation, axis_type, transform, sharded):
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType[axis_type],), devices=jax.devices("cpu"))
    want = jax.jit(grad(layer("xla")))(DATA, ARGS)
    with jax.set_mesh(mesh):
        placed = [{k: jax.device_put(v, P("d") if k in sharded else P()) for k, v in d.items()} for d in (DATA, ARGS)]
        assert_close(jax.jit(transform(layer(implementation)))(*placed), want, BOUNDS["float32"])


@pytest.mark.lowering
@pytest.mark.parametrize("transform", [grad, lambda f: grad(per_shard(f))], ids=["Explicit", "shard_map"])
def test_four_h100s_gather_nothing(transform):
    specs = jax.tree.map(lambda _: P("d"), DATA), jax.tree.map(lambda _: P(), ARGS)
    compiled = offline.compile_for(transform(layer("mosaic")), DATA, ARGS, specs=specs)
    assert offline.kernel_count(compiled) == 3
    assert offline.collectives(compiled) == ["all-reduce"]
