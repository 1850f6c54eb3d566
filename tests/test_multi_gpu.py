"""The training steps of docs/multi-gpu.md, taken from the page itself."""

import functools
import math
import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import pallas_ops
from tests.support import interpreter, offline
from tests.support.accuracy import BOUNDS, assert_close

PAGE = Path(__file__).parent.parent / "docs" / "multi-gpu.md"
STEPS = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
AUTO, EXPLICIT = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit
KERNELS = {"conv", "pool", "gru_forward", "gru_backward", "adamw_norm", "adamw_step"}  # how their names start


@functools.cache
def run_page(implementation):
    """The page's names, and the parameters, state and launched kernels of each of its steps."""
    if jax.default_backend() != "cpu":
        pytest.skip("needs the forced CPU devices")
    page, history = {}, []
    with interpreter.as_gpu(), pallas_ops.options(implementation=implementation):
        for block in STEPS:
            interpreter.launches.clear()
            exec(block, page)
            results = jax.tree.map(np.array, (page["params"], page["state"]))
            launched = {kind for kind in KERNELS for name in interpreter.launches if name.startswith(kind)}
            history.append((results, launched))
    assert page["mesh"].size == 4 and len(history) == 4
    return page, history


@pytest.mark.parametrize("implementation", [None, "mosaic", "xla"])
@pytest.mark.slow
def test_four_devices_match_optax_on_one(implementation):
    page, history = run_page(implementation)
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-2))

    @jax.jit
    def step(params, state):
        updates, state = tx.update(jax.grad(page["loss"])(params, *jax.device_get(page["batch"])), state, params)
        return optax.apply_updates(params, updates), state

    params = page["init"](8)
    state = tx.init(params)
    for got, launched in history:
        params, state = step(params, state)
        assert_close(got, (params, state), BOUNDS["float32"])
        assert launched == (set() if implementation == "xla" else KERNELS)


def sizes_of(kind, compiled):
    """The number of elements in each result of each instruction whose text matches `kind`."""
    lines = (line for line in compiled.as_text().splitlines() if re.search(kind, line))
    results = (re.search(r" = (.*?) [\w-]+\(", line)[1] for line in lines)
    return [math.prod(map(int, shape.split(","))) for text in results for shape in re.findall(r"f32\[([\d,]+)\]", text)]


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("kind", "axis_type"),
    [
        ("data parallel", AUTO),
        ("data parallel", EXPLICIT),
        ("fsdp", AUTO),
        ("sharded optimizer", EXPLICIT),
        ("shard_map", EXPLICIT),
    ],
    ids=str,
)
def test_compiled_for_four_h100s(kind, axis_type):
    offline.gpus()
    page, _ = run_page("xla")
    params = page["init"](64)
    state = jax.eval_shape(page["tx"].init, params)
    x, targets = batch = tuple(jax.ShapeDtypeStruct(shape, "float32") for shape in [(140, 51, 10, 64), (140, 64)])
    shards_state = kind in ("fsdp", "sharded optimizer")

    def specs_of(tree, is_split):
        return jax.tree.map(page["split_last_axis"] if is_split else lambda _: jax.P(), tree)

    specs = specs_of(params, kind == "fsdp"), specs_of(state, shards_state), (jax.P("d"),) * 2
    step = page["manual_step" if kind == "shard_map" else "train_step"]
    compiled = offline.compile_for(step, params, state, batch, specs=specs, axis_type=axis_type, donate_argnums=(0, 1))

    # Every op has kernels, and they write a quarter of the batch.
    for op, whole in {"conv": x.size, "pool": x.size, "gru_forward": 51 * targets.size}.items():
        written = sizes_of(rf"mosaic_gpu.*{op}\w*_mosaic_gpu", compiled)
        assert whole // 4 in written, op
    assert max(sizes_of("= ", compiled)) < x.size // 2
    share = 4 if shards_state else 1
    assert max(sizes_of("mosaic_gpu.*adamw_step_mosaic_gpu", compiled)) == params["kernel"].size // share

    collectives = set(offline.collectives(compiled))
    if shards_state:
        assert "all-gather" in collectives and collectives <= {"all-gather", "all-reduce", "reduce-scatter"}
        weights = {p.size // parts for p in params.values() for parts in (1, 4)}
        assert set(sizes_of(r" all-gather(-start)?\(", compiled)) <= weights
    else:
        assert collectives == {"all-reduce"}


def test_a_layer_and_its_optimizer_under_explicit_axes():
    rng = np.random.default_rng(0)
    x, start = rng.standard_normal((4, 5, 3), np.float32), rng.standard_normal((2, 4, 4), np.float32)
    masks = {"seq_lengths": np.array([5, 2, 0, 4]), "resets": rng.random((4, 5)) < 0.3}

    @jax.jit
    def trained(x, start, masks):
        layer = pallas_ops.nnx.GRU(3, 4, bidirectional=True, rngs=nnx.Rngs(0))
        optimizer = pallas_ops.nnx.Optimizer(layer, pallas_ops.adamw(1e-2), wrt=nnx.Param)
        optimizer.update(layer, nnx.grad(lambda layer: layer(x, initial_carry=start, **masks)[1].sum())(layer))
        return nnx.state(optimizer), layer(x, initial_carry=start, **masks)

    want = trained(x, start, masks)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (EXPLICIT,), devices=jax.devices("cpu"))):
        got = trained(*jax.device_put((x, start, masks), (jax.P("d"), jax.P(None, "d"), jax.P("d"))))
    assert [y.sharding.shard_shape(y.shape) for y in got[1]] == [(2, 1, 4), (1, 5, 8)]
    assert_close(got, want, BOUNDS["float32"])
