"""Arguments, errors and the choice of path."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_ops import adaptive_avg_pool2d, adaptive_max_pool2d, avg_pool, explain, max_pool
from tests.pool import oracle
from tests.support import offline
from tests.support.accuracy import EXACT_FLOAT32, assert_close
from tests.support.data import normal

every_path = pytest.mark.parametrize("implementation", [None, "xla", "mosaic"])
IMAGE = normal((2, 6, 5, 3))


@pytest.mark.parametrize(
    ("output_size", "size"),
    [
        (4, (4, 4)),
        (np.int64(4), (4, 4)),
        ([4, 2], (4, 2)),
        (np.array([4, 2]), (4, 2)),
        ((None, 2), (6, 2)),
        ((4, None), (4, 5)),
        ((None, None), (6, 5)),
    ],
)
@pytest.mark.parametrize("implementation", [None, "mosaic"])
def test_forms_of_output_size(output_size, size, implementation):
    y = adaptive_avg_pool2d(IMAGE, output_size, implementation=implementation)
    assert_close(y, oracle.pool(IMAGE, size), EXACT_FLOAT32)


@every_path
@pytest.mark.parametrize("output_size", [0, -1, (2, 0), (2,), (2, 2, 2), 2.0, (2, 2.5), True, "22", None])
def test_bad_output_size(output_size, implementation):
    with pytest.raises(ValueError, match="output_size must be") as error:
        adaptive_avg_pool2d(IMAGE, output_size, implementation=implementation)
    assert repr(output_size) in str(error.value)


def test_traced_output_size():
    with pytest.raises(ValueError, match="known at trace time"):
        jax.jit(adaptive_avg_pool2d)(IMAGE, 2)


@every_path
@pytest.mark.parametrize(
    ("shape", "channels_first"), [((5, 5), False), ((), True), ((2, 0, 5, 3), False), ((2, 3, 5, 0), True)]
)
def test_bad_shape(shape, channels_first, implementation):
    with pytest.raises(ValueError, match="x must be") as error:
        adaptive_avg_pool2d(np.zeros(shape), 2, channels_first=channels_first, implementation=implementation)
    assert str(shape) in str(error.value)


@every_path
@pytest.mark.parametrize("dtype", ["int32", "uint8", "bool", "complex64"])
def test_bad_dtype(dtype, implementation):
    with pytest.raises(TypeError, match=f"x must have a real floating-point dtype, but got {dtype}"):
        adaptive_avg_pool2d(IMAGE.astype(dtype), 2, implementation=implementation)


@pytest.mark.parametrize("option", [{"implementation": "triton"}, {"channels_first": "NCHW"}])
def test_bad_option(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        adaptive_avg_pool2d(IMAGE, 2, **option)


@pytest.mark.parametrize(
    ("shape", "dtype", "limit"),
    [
        ((4, 4, 1), jnp.float64, "float64"),
        ((2**31, 1, 1), jnp.float16, "at most"),
        ((2, 1, 2**31 + 8), jnp.float16, "at most"),
        ((2**31 + 1, 1, 1, 8), jnp.float16, "at most"),
    ],
)
def test_kernels_name_their_limit(shape, dtype, limit):
    with jax.enable_x64(), pytest.raises(NotImplementedError, match=limit):
        jax.eval_shape(lambda x: adaptive_avg_pool2d(x, 2, implementation="mosaic"), jax.ShapeDtypeStruct(shape, dtype))


@pytest.mark.parametrize(
    ("shape", "size", "path"),
    [
        ((6, 5, 3), 4, "Mosaic GPU kernels"),
        ((6, 5, 3), (6, 5), "XLA"),
        ((512, 512, 3), 1, "XLA"),
        ((512, 512, 3), 7, "Mosaic GPU kernels"),
        ((512, 512, 8), 1, "Mosaic GPU kernels"),
    ],
)
def test_default_path_on_an_h100_is_logged_once(shape, size, path, caplog):
    with offline.as_on_h100(), caplog.at_level(logging.INFO, "pallas_ops"):
        offline.lower(lambda x: adaptive_avg_pool2d(x, size), jax.ShapeDtypeStruct(shape, jnp.float32))
    (message,) = caplog.messages
    assert message.replace(" (output)", "").startswith(f"adaptive_avg_pool2d runs on {path}")


@pytest.mark.parametrize(
    ("function", "side", "window", "stride", "alone", "in_training"),
    [
        (max_pool, 56, 3, 2, "xla", ["mosaic"]),
        (max_pool, 56, 3, 1, "mosaic", ["mosaic"]),
        (avg_pool, 56, 2, 2, "xla", ["xla", "mosaic"]),
        (avg_pool, 56, 14, 14, "mosaic", ["mosaic"]),
        (avg_pool, 56, 56, 56, "mosaic", ["mosaic"]),
        (avg_pool, 56, 56, 1, "xla", ["xla"]),
        (avg_pool, 4, 3, 1, "xla", ["xla", "mosaic"]),
    ],
)
def test_xla_keeps_the_outputs_that_it_fuses(function, side, window, stride, alone, in_training):
    def total(x):
        return function(x, (window, window), (stride, stride)).sum()

    x = jax.ShapeDtypeStruct((32, side, side, 64), jnp.bfloat16)
    with offline.as_on_h100():
        assert [row.path for row in explain(total)(x)] == [alone]
        assert [row.path for row in explain(jax.value_and_grad(total))(x)] == in_training


@every_path
@pytest.mark.parametrize("function", [max_pool, avg_pool])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((2,), r"window_shape must be a sequence .* but got 2"),
        (((2, 0),), r"window_shape must be .* but got \(2, 0\)"),
        (((2, 2), 2), r"strides must be a sequence .* but got 2"),
        (((2, 2), (2,)), r"strides must be as long as window_shape, \(2, 2\), but got \(2,\)"),
        (((2, 2), None, "FULL"), "padding must be .* but got 'FULL'"),
        (((2, 2), None, (1, 1)), r"padding must be .* but got \(1, 1\)"),
        (((2, 2), None, [(1, 1)]), "for each of the 2 pooled axes"),
        (((2,) * 4,), r"at least 5 axes, but has shape \(2, 6, 5, 3\)"),
    ],
)
def test_bad_windows(function, arguments, message, implementation):
    with pytest.raises(ValueError, match=message):
        function(IMAGE, *arguments, implementation=implementation)


def test_a_maximum_names_its_largest_window():
    image = jax.ShapeDtypeStruct((300, 300, 8), jnp.float16)
    with pytest.raises(NotImplementedError, match="at most 65,536 elements"):
        jax.eval_shape(lambda x: adaptive_max_pool2d(x, 1, implementation="mosaic"), image)
