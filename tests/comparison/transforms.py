"""Ways to call a case. Each returns a function, its arguments, and a function that gives what it should return."""

import functools

import jax
import numpy as np
from jax import lax

_COPIES = 3


def _with_gradients(function):
    def run(data, weights, constants, cotangents):
        if cotangents is None:
            return function(data, weights, constants), None
        results, pull_back = jax.vjp(lambda *args: function(*args, constants), data, weights)
        return results, pull_back(cotangents)

    return run


def _stacked(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def _once(wrap, case):
    arrays = case.arrays(0)
    return _with_gradients(wrap(case.function)), arrays, lambda: case.expected(*arrays)


def _each_with_its_weights(wrap, case):
    copies = [case.arrays(seed) for seed in range(_COPIES)]
    return _with_gradients(wrap(case.function)), _stacked(copies), lambda: _stacked([case.expected(*a) for a in copies])


def _sharing_weights(case):
    weights = case.arrays(0).weights
    copies = [case.arrays(seed)._replace(weights=weights) for seed in range(_COPIES)]

    def expected():
        results, grads = _stacked([case.expected(*arrays) for arrays in copies])
        return results, grads and (grads[0], jax.tree.map(lambda grad: grad.sum(0), grads[1]))

    return _with_gradients(jax.vmap(case.function, (0, None, 0))), _stacked(copies)._replace(weights=weights), expected


def _scanned(function):
    return lambda *args: lax.map(lambda own: function(*own), args)


TRANSFORMS = {
    "plain": functools.partial(_once, lambda function: function),
    "checkpoint": functools.partial(_once, jax.checkpoint),
    "vmap": _sharing_weights,
    "vmap over weights": functools.partial(_each_with_its_weights, jax.vmap),
    "scan": functools.partial(_each_with_its_weights, _scanned),
}
