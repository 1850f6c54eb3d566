"""Kernels take and give whole, aligned arrays, even where the program has slices at odd offsets."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import pallas_ops
from tests.support import offline
from tests.support.accuracy import assert_close
from tests.support.data import normal

SIZE = 3072


def pool(x, implementation):
    return pallas_ops.adaptive_avg_pool2d(x.reshape(8, 8, 48), 4, implementation=implementation)


def conv(x, implementation):
    kernel = jnp.full((1, 3, 1, 48), 0.5)
    return pallas_ops.conv2d(x.reshape(8, 8, 48), kernel, feature_group_count=48, implementation=implementation)


def gru(x, implementation):
    return pallas_ops.gru_scan(x.reshape(8, 8, 48), jnp.eye(16, 48), implementation=implementation)[1]


def on_slices(op, implementation):
    """Reads and writes at offsets of one element, outside a loop and inside one."""

    def turn(i, results):
        source, target = results
        y = op(lax.dynamic_slice(source, [i], [SIZE]), implementation)
        return source, lax.dynamic_update_slice(target, y.ravel(), [i])

    return lambda flat: (op(flat[1 : SIZE + 1], implementation), lax.fori_loop(0, 3, turn, (flat, flat))[1])


@pytest.mark.lowering
@pytest.mark.parametrize("op", [pool, conv, gru])
def test_no_slice_is_fused_into_a_kernel(op):
    compiled = offline.compile_for(on_slices(op, "mosaic"), normal(SIZE + 5))
    assert offline.kernel_count(compiled) == (4 if op is gru else 2) and not offline.fuses_slices(compiled)


@pytest.mark.gpu
@pytest.mark.parametrize("op", [pool, conv, gru])
def test_slices_at_odd_offsets(op):
    got, want = (jax.jit(on_slices(op, path))(normal(SIZE + 5)) for path in ("mosaic", "xla"))
    assert_close(got, want, 2e-3)
