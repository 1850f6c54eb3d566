"""The three libraries' layers behind one interface, so that each test covers them all."""

import equinox as eqx
import jax
import numpy as np
from flax import nnx

import pallas_ops

FEATURES, HIDDEN = 5, 4


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def randomised(tree, seed=0):
    """New values for every array, biases included."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten([(normal((seed, i), *x.shape) / 2).astype(x.dtype) for i, x in enumerate(leaves)])


def _nnx(cell, hidden, **options):
    kind = getattr(pallas_ops.nnx, cell)
    graph, state = nnx.split(nnx.eval_shape(lambda: kind(FEATURES, hidden, **options, rngs=nnx.Rngs(0))))

    def weights(params, direction, layer):
        return nnx.to_pure_dict(params)[direction][layer]

    return state, lambda params, *args, **kwargs: nnx.merge(graph, params)(*args, **kwargs), weights


def _linen(cell, hidden, **options):
    layer = getattr(pallas_ops.linen, cell)(hidden, **options)
    variables = jax.eval_shape(layer.init, jax.random.key(0), normal(0, 1, FEATURES))
    return variables, layer.apply, lambda params, direction, layer: params["params"][f"{direction}_{layer}"]


def _equinox(cell, hidden, **options):
    layer = eqx.filter_eval_shape(getattr(pallas_ops.equinox, cell), FEATURES, hidden, **options, key=jax.random.key(0))
    return layer, type(layer).__call__, lambda params, direction, layer: getattr(params, direction)[layer]


LIBRARIES = {"nnx": _nnx, "linen": _linen, "equinox": _equinox}


def make(library, cell="GRU", hidden=HIDDEN, **options):
    """Random `params`, `apply(params, x, ...)` and `weights(params, direction, layer)`."""
    types, apply, weights = LIBRARIES[library](cell, hidden, **options)
    return randomised(types), apply, weights
