"""Activations for the references. JAX's have slopes like `y * (1 - y)`, which cancel where they saturate."""

import jax
from jax import lax

sigmoid = jax.custom_jvp(lambda x: lax.logistic(x))
sigmoid.defjvps(lambda dx, y, x: dx * (y * sigmoid(-x)))

tanh = jax.custom_jvp(lambda x: lax.tanh(x))
tanh.defjvps(lambda dx, _, x: dx * (4 * sigmoid(2 * x) * sigmoid(-2 * x)))
