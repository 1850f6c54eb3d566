"""What is compiled for H100s."""

import collections
import functools
import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import P

import pallas_ops
from tests.adamw.common import SLICED_USES, advance, both_methods
from tests.support import offline, resources

pytestmark = pytest.mark.lowering


def types(*shapes, dtype=jnp.float32):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def in_donation_order(tx, params):
    """JAX pairs donated arguments with results of their type in order, so parameters come before state in both."""
    return lambda grads, params, state: tx.step(grads, state, params), params, params, jax.eval_shape(tx.init, params)


def operations(compiled):
    text = compiled.as_text()
    return collections.Counter(re.findall(r" ([a-z-]+)\(", text[text.index("ENTRY") :]))


def test_a_donated_step_is_one_kernel_in_place():
    params = types((50257, 768), (2**31 + 5,), (7,), (), (1024, 768))
    step = in_donation_order(pallas_ops.adamw(0.1, implementation="mosaic"), params)
    compiled = offline.compile_for(*step, donate_argnums=(1, 2))
    assert compiled.memory_analysis().temp_size_in_bytes < 2**14
    counts = operations(compiled)
    assert (counts["custom-call"], counts["fusion"], counts["copy"]) == (1, 1, 0)  # The fusion increments the count.


def test_update_on_xla_derives_the_corrections_once_and_launches_no_more_than_optax():
    params = types((128, 384), (384,), (128, 128), (128,), (7,), ())

    def compiled(tx):
        def step(grads, params, state):
            return advance(tx, "update", grads, state, params)

        return offline.compile_for(step, params, params, jax.eval_shape(tx.init, params), donate_argnums=(1, 2))

    ours = compiled(pallas_ops.adamw(0.1, implementation="xla"))
    assert ours.as_text().count(" exponential-minus-one(") == 2
    assert operations(ours)["fusion"] <= operations(compiled(optax.adamw(0.1)))["fusion"]


@both_methods
@pytest.mark.parametrize("use", SLICED_USES.values(), ids=SLICED_USES)
def test_no_slice_is_fused_into_an_update_in_place(use, method):
    tx = pallas_ops.adamw(0.1, implementation="mosaic")
    compiled = offline.compile_for(functools.partial(use, tx, method), *types((2, 1024)))
    assert offline.kernel_count(compiled) == 1 and not offline.fuses_slices(compiled)


def test_the_most_demanding_kernel_does_not_spill():
    options = {"nesterov": True, "stochastic_rounding": True, "max_grad_norm": 1.0, "skip_nonfinite": True}
    tx = pallas_ops.adamw(0.1, **options, implementation="mosaic")
    params = types((2**24 + 1,), dtype=jnp.bfloat16)
    found = resources.kernel_resources(*in_donation_order(tx, params))
    assert len(found) == 2 and all(registers <= 128 and not spilled for registers, spilled in found)


@pytest.mark.parametrize(("dtype", "loaded_bytes"), [("bfloat16", 8 * 8), ("float16", 8 * 12)])
def test_rounding_leaves_room_for_enough_loads_in_flight(dtype, loaded_bytes):
    """With a register for each byte that a thread loads, a multiprocessor's threads have about 64 KiB in flight."""
    tx = pallas_ops.adamw(0.1, implementation="mosaic")
    params = types((2**24,), dtype=dtype)
    ((registers, spilled),) = resources.kernel_resources(*in_donation_order(tx, params))
    assert registers <= loaded_bytes and not spilled


@both_methods
def test_arguments_are_passed_in_the_order_that_kernels_index_them(method, tmp_path, monkeypatch):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    tx = pallas_ops.adamw(0.1, mu_dtype="bfloat16", stochastic_rounding=True, max_grad_norm=1, implementation="mosaic")
    params = types((5,), (9, 9), (5,), (3000 + len(method),))
    offline.compile_for(getattr(tx, method), params, jax.eval_shape(tx.init, params), params)
    dumps = [path.read_text() for path in tmp_path.glob("*.ptx")]
    assert len(dumps) == 2
    for ptx in dumps:
        loaded = dict(re.findall(r"ld\.param\S*\s+(%rd\d+), \[\w+_param_(\d+)\]", ptx))
        low_halves = dict(re.findall(r"cvt\.u32\.u64\s+(%r\d+), (%rd\d+)", ptx))
        listed = re.search(r"/\* arguments: (.*?) \*/", ptx)[1].split()[::2]
        declared = re.findall(r"\.param (\.\w+)", ptx)
        assert declared == [".u64"] * len(listed)
        assert [int(loaded[low_halves[register]]) for register in listed] == list(range(len(listed)))


@pytest.mark.parametrize("style", ["explicit", "shard_map"])
@pytest.mark.parametrize("clips", [False, True], ids=["plain", "clipped and rounded"])
def test_four_gpus_update_their_own_shards(style, clips):
    options = {"max_grad_norm": 1.0} if clips else {"stochastic_rounding": False}
    tx = pallas_ops.adamw(0.1, mu_dtype="bfloat16", **options, implementation="mosaic")
    step, *args = in_donation_order(tx, types((4096, 512), (512, 4096), (512,)))
    own = [P("d"), P(None, "d"), P()]
    specs = (own, own, (args[2][0]._replace(count=P(), mu=own, nu=own), *args[2][1:]))
    if style == "shard_map":
        step = jax.shard_map(step, in_specs=specs, out_specs=specs[1:])
    compiled = offline.compile_for(step, *args, specs=specs, donate_argnums=(1, 2))
    assert offline.collectives(compiled) == (["all-reduce"] if clips else [])
    # Sharded leaves and the replicated one are apart where a norm, noise or shard_map tells them apart.
    assert offline.kernel_count(compiled) == (4 if clips else 2 if style == "shard_map" else 1)
    assert compiled.memory_analysis().temp_size_in_bytes < 2**16 and "[4096,512]" not in compiled.as_text()
