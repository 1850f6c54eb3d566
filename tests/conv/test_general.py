"""`conv_general_dilated` against lax, and inside Flax's layers."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_ops import conv_general_dilated
from tests.conv.layers import both_paths
from tests.support import offline
from tests.support.accuracy import BOUNDS, assert_close, assert_same_bits
from tests.support.data import normal

DEPTHWISE = {"window_strides": (1, 1), "padding": "SAME", "feature_group_count": 4}
LHS, RHS = normal((2, 4, 6, 7)), normal((4, 1, 3, 3), seed=1)


def value_and_gradients(function, *arguments):
    y, pull_back = jax.vjp(function, *arguments)
    return y, pull_back(normal(y.shape, seed=2))


@both_paths
@pytest.mark.parametrize(
    ("lhs", "rhs", "options"),
    [
        ((2, 4, 6, 7), (4, 1, 3, 2), {"window_strides": (2, 1), "padding": "SAME_LOWER"}),
        ((2, 4, 19), (8, 1, 3), {"window_strides": [2], "padding": [[4, 0]], "rhs_dilation": [2]}),
        ((2, 19, 4), (5, 1, 4), {"window_strides": (1,), "dimension_numbers": ("NWC", "WIO", "NWC")}),
        ((7, 4, 2, 6), (1, 2, 4, 3), {"window_strides": (1, 2), "dimension_numbers": ("WCNH", "IWOH", "CHWN")}),
        ((2, 4, 6, 7), (4, 1, 3, 3), {"lhs_dilation": (1, 1), "padding": [(0, 2), (1, 0)]}),
    ],
)
def test_layouts(lhs, rhs, options, implementation):
    arrays, options = (normal(lhs), normal(rhs, seed=1)), DEPTHWISE | options
    ours = functools.partial(conv_general_dilated, **options, implementation=implementation)
    want = value_and_gradients(functools.partial(lax.conv_general_dilated, **options), *arrays)
    assert_close(jax.jit(functools.partial(value_and_gradients, ours))(*arrays), want, BOUNDS["float32"])
    assert offline.kernel_count(offline.lower(ours, *arrays)) == (implementation == "mosaic")


@pytest.mark.parametrize(
    ("lhs", "rhs", "options", "limit"),
    [
        (LHS, normal((4, 4, 3, 3)), {"feature_group_count": 1, "batch_group_count": 2}, "batch_group_count"),
        (LHS[..., None, None], RHS[..., None, None], {"window_strides": (1,) * 4}, "not 4-D"),
        (LHS[..., None], normal((4, 1, 8, 2, 2)), {"window_strides": (1,) * 3}, "3-D windows up to 7 a side"),
        (LHS.astype(np.complex64), RHS.astype(np.complex64), {}, "not complex64"),
        (LHS.astype(np.float16), RHS.astype(np.float16), {"preferred_element_type": jnp.bfloat16}, "preferred_element"),
    ],
)
def test_what_only_lax_does(lhs, rhs, options, limit):
    options = DEPTHWISE | options
    with offline.as_on_h100():
        assert_same_bits(conv_general_dilated(lhs, rhs, **options), lax.conv_general_dilated(lhs, rhs, **options))
    with pytest.raises(NotImplementedError, match=limit):
        conv_general_dilated(lhs, rhs, **options, implementation="mosaic")


@both_paths
@pytest.mark.parametrize(
    ("rhs", "options"),
    [(RHS.astype(np.float16), {}), (RHS[0], {}), (RHS, {"feature_group_count": 3}), (RHS, {"padding": "CAUSAL"})],
)
def test_errors_are_laxs(rhs, options, implementation):
    with pytest.raises((TypeError, ValueError, RuntimeError)) as expected:
        lax.conv_general_dilated(LHS, rhs, **DEPTHWISE | options)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        conv_general_dilated(LHS, rhs, **DEPTHWISE | options, implementation=implementation)


@both_paths
def test_an_empty_window_is_left_to_lax_to_refuse(implementation):
    with pytest.raises(ValueError, match="window"):
        conv_general_dilated(
            normal((1, 2, 4, 4)),
            normal((2, 1, 0, 3)),
            (1, 1),
            "VALID",
            feature_group_count=2,
            implementation=implementation,
        )


FLAX_LAYERS = pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 20, 4), {"kernel_size": (4,), "padding": "CAUSAL", "kernel_dilation": 2, "feature_group_count": 4}),
        ((2, 6, 7, 4), {"kernel_size": (3, 3), "strides": 2, "feature_group_count": 2}),
    ],
)
HOOK = {"conv_general_dilated": functools.partial(conv_general_dilated, implementation="mosaic")}


@FLAX_LAYERS
def test_nnx_hook(shape, options):
    nnx = pytest.importorskip("flax.nnx")
    x = normal(shape)
    plain, ours = (nnx.split(nnx.Conv(4, 4, **options, **hook, rngs=nnx.Rngs(0))) for hook in ({}, HOOK))
    assert_same_bits(ours[1], plain[1])

    def run(graph):
        return jax.jit(functools.partial(value_and_gradients, lambda state, x: nnx.merge(graph, state)(x)))

    assert_close(run(ours[0])(plain[1], x), run(plain[0])(plain[1], x), BOUNDS["float32"])
    assert offline.kernel_count(offline.lower(run(ours[0]), plain[1], x)) >= 2


@FLAX_LAYERS
def test_linen_hook(shape, options):
    linen = pytest.importorskip("flax.linen")
    x, plain, ours = normal(shape), linen.Conv(4, **options), linen.Conv(4, **options, **HOOK)
    variables = plain.init(jax.random.key(0), x)
    assert_same_bits(jax.jit(ours.init)(jax.random.key(0), x), jax.jit(plain.init)(jax.random.key(0), x))
    run = jax.jit(functools.partial(value_and_gradients, ours.apply))
    assert_close(run(variables, x), value_and_gradients(plain.apply, variables, x), BOUNDS["float32"])
    assert offline.kernel_count(offline.lower(run, variables, x)) >= 2
