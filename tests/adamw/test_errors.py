"""Bad input, and the choice of path."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pallas_ops
from tests.adamw.common import both_methods, random_tree
from tests.support import interpreter, offline
from tests.support.accuracy import assert_same_bits

every_path = pytest.mark.parametrize("implementation", [None, "xla", "mosaic"])
PARAMS = {"layer": {"w": np.ones((2, 3), np.float32)}}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"learning_rate": "fast"}, TypeError, "learning_rate must be a real number, but got 'fast'"),
        ({"learning_rate": None}, TypeError, "learning_rate must be a real number"),
        ({"learning_rate": np.ones(3)}, ValueError, r"learning_rate must be a scalar, but has shape \(3,\)"),
        ({"learning_rate": np.nan}, ValueError, "learning_rate must be a number, but got nan"),
        ({"b1": 1.0}, ValueError, "b1 must be at least 0 and below 1, but got 1.0"),
        ({"b1": (0.9, 0.999)}, ValueError, "b1 must be a scalar"),
        ({"b2": -0.1}, ValueError, "b2 must be at least 0"),
        ({"b2": np.float16(0.99)}, ValueError, "b2 .* is float16"),
        ({"eps": np.asarray(1e-8, jnp.bfloat16)}, ValueError, "eps .* is bfloat16"),
        ({"eps": -1e-8}, ValueError, "eps must be at least 0"),
        ({"max_grad_norm": -1}, ValueError, "max_grad_norm must be at least 0"),
        ({"max_grad_norm": True}, TypeError, "max_grad_norm must be a real number"),
        ({"mu_dtype": jnp.int8}, TypeError, "mu_dtype must be None or a floating-point dtype"),
        ({"nu_dtype": "half precision"}, TypeError, "nu_dtype must be None or a floating-point dtype"),
        ({"nu_dtype": jnp.float8_e4m3fn}, TypeError, "nu_dtype must be .* of at least 16 bits"),
        ({"mu_dtype": "float8_e5m2"}, TypeError, "mu_dtype must be .* of at least 16 bits"),
        ({"stochastic_rounding": "auto"}, TypeError, "stochastic_rounding must be True or False"),
        ({"nesterov": "yes"}, TypeError, "nesterov must be True or False"),
        ({"implementation": "triton"}, ValueError, "implementation must be"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        pallas_ops.adamw(**{"learning_rate": 0.1} | options)


@every_path
@both_methods
def test_bad_trees(implementation, method):
    tx = pallas_ops.adamw(0.1, implementation=implementation)
    run = getattr(tx, method)
    state = tx.init(PARAMS)
    integers = jax.tree.map(lambda x: x.astype(np.int32), PARAMS)
    with pytest.raises(TypeError, match=r"params\['layer'\]\['w'\] must have a floating-point dtype, but got int32"):
        tx.init(integers)
    with pytest.raises(TypeError, match=r"params\['layer'\]\['w'\] .* int32"):
        run(jax.tree.map(lambda x: np.zeros(x.shape, jax.dtypes.float0), PARAMS), state, integers)
    with pytest.raises(TypeError, match=r"grads\['layer'\]\['w'\] .* int32"):
        run(integers, state, PARAMS)
    with pytest.raises(TypeError, match="complex64, so its parameter and mu must be complex too"):
        run(jax.tree.map(lambda x: x * 1j, PARAMS), state, PARAMS)
    with pytest.raises(ValueError, match=r"grads\['layer'\]\['w'\] must have the shape .* \(2, 3\), but has \(3, 2\)"):
        run(jax.tree.map(np.transpose, PARAMS), state, PARAMS)
    with pytest.raises(ValueError, match="grads and params must have the same tree structure"):
        run(PARAMS["layer"], state, PARAMS)
    with pytest.raises(ValueError, match="grads and the state's mu must have the same tree structure"):
        run(PARAMS["layer"], state, PARAMS["layer"])
    with pytest.raises(ValueError, match="needs params"):
        run(PARAMS, state, None)
    with pytest.raises(ValueError, match="grads, state, params"):
        run(PARAMS, PARAMS, state)
    with pytest.raises(ValueError, match="learning_rate is a constant, but state was made for a schedule"):
        run(PARAMS, optax.adamw(lambda count: 0.1).init(PARAMS), PARAMS)
    with pytest.raises(ValueError, match=r"scalar step counts, but has one of shape \(3,\)"):
        run(PARAMS, (state[0]._replace(count=np.arange(3)), *state[1:]), PARAMS)


def test_moments_of_8_bits_are_refused_wherever_they_come_from():
    tx = pallas_ops.adamw(0.1)
    with pytest.raises(TypeError, match=r"params\['layer'\]\['w'\] is float8_e4m3fn, but its moments need"):
        tx.init(optax.tree.cast(PARAMS, jnp.float8_e4m3fn))
    with pytest.raises(TypeError, match=r"the state's mu\['layer'\]\['w'\] must have at least 16 bits"):
        tx.step(PARAMS, optax.adamw(0.1, mu_dtype=jnp.float8_e5m2).init(PARAMS), PARAMS)


def test_init_takes_types_as_optax_does():
    types = jax.eval_shape(lambda: PARAMS)
    assert_same_bits(pallas_ops.adamw(0.1).init(types), optax.adamw(0.1).init(types))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": {"other": True}}, "mask must have the structure of params"),
        ({"mask": {"layer": np.ones((2, 3), bool)}}, "mask must hold one static bool"),
        ({"mask": {"layer": "no_decay"}}, "mask must hold one static bool"),
        ({"weight_decay": lambda count: jnp.ones(2)}, "weight_decay schedule must be a scalar"),
    ],
)
def test_bad_masks_and_schedules(options, message):
    tx = pallas_ops.adamw(0.1, **options)
    with pytest.raises(ValueError, match=message):
        tx.step(PARAMS, tx.init(PARAMS), PARAMS)


@both_methods
@pytest.mark.parametrize("dtype", ["complex64", "float64"])
def test_mosaic_refuses_other_dtypes(method, dtype):
    with jax.enable_x64(), pytest.raises(NotImplementedError, match=dtype):
        tx = pallas_ops.adamw(0.1, implementation="mosaic")
        params = [jnp.ones(3, "float32"), jnp.ones(3, dtype)]
        getattr(tx, method)(params, tx.init(params), params)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a machine with no GPU")
def test_mosaic_without_a_gpu_names_the_cause():
    tx = pallas_ops.adamw(0.1, implementation="mosaic")
    with interpreter.uninstalled(), pytest.raises(NotImplementedError, match="NVIDIA GPU"):
        tx.step(PARAMS, tx.init(PARAMS), PARAMS)


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("method", "options", "extra", "kernels", "rows"),
    [
        ("step", {}, {}, 1, [("", "mosaic")]),
        ("step", {"implementation": "xla"}, {}, 0, [("", "xla")]),
        ("update", {}, {}, 0, [("", "xla")]),
        ("update", {"max_grad_norm": 1.0}, {}, 1, [("norm", "mosaic"), ("update", "xla")]),
        ("step", {}, {"z": np.ones(3, "complex64")}, 1, [("update", "mosaic"), ("update", "xla")]),
    ],
)
def test_the_default_path(method, options, extra, kernels, rows):
    tx = pallas_ops.adamw(0.1, **options)
    params = random_tree(0) | extra
    args = params, tx.init(params), params
    with offline.as_on_h100():
        assert offline.kernel_count(offline.lower(getattr(tx, method), *args)) == kernels
        assert sorted((row.part, row.path) for row in pallas_ops.explain(getattr(tx, method))(*args)) == rows
