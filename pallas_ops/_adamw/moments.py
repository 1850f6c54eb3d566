"""The moments before the first step: their dtypes, and how a checkpoint with float16 moments loads into them."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from pallas_ops._core.trees import PyTree


def initial_state(params: PyTree, mu_dtype: np.dtype | None, nu_dtype: np.dtype | None) -> optax.ScaleByAdamState:
    """`params` is a tree of floating-point arrays."""
    has_float16_params = any(param.dtype == jnp.float16 for param in jax.tree.leaves(params))
    wants_float16 = any(dtype is not None and dtype == jnp.float16 for dtype in (mu_dtype, nu_dtype))
    state_type = _WideningState if has_float16_params and not wants_float16 else optax.ScaleByAdamState
    return state_type(count=jnp.zeros((), jnp.int32), mu=_zeros(params, mu_dtype), nu=_zeros(params, nu_dtype))


def _zeros(params: PyTree, dtype: np.dtype | None) -> PyTree:
    def moment(path: jax.tree_util.KeyPath, param: jax.Array) -> jax.Array:
        if dtype is not None:
            return jnp.zeros_like(param, dtype)
        if param.dtype.itemsize < 2:
            raise TypeError(
                f"params{jax.tree_util.keystr(path)} is {param.dtype}, but its moments need at least 16 bits. "
                "To train it, pass mu_dtype and nu_dtype. To freeze it, use pallas_ops.partition."
            )
        # float16 cannot hold the square of a gradient under 2e-4 or over 255.
        return jnp.zeros_like(param, jnp.float32 if param.dtype == jnp.float16 else param.dtype)

    return jax.tree.map_with_path(moment, params)


class _EqualToOptaxState(type):
    """The metaclass that makes `_WideningState` compare equal to optax's class.

    JAX compares two trees by the classes of their named tuples. Without this, the state from `init` would not match the
    state after a step, as the carry of a `lax.scan` has to, nor the state of `optax.adamw`.
    """

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is optax.ScaleByAdamState

    def __hash__(cls) -> int:
        return hash(optax.ScaleByAdamState)


class _WideningState(optax.ScaleByAdamState, metaclass=_EqualToOptaxState):
    """optax's state, except that float16 moments become float32 when they are put into it.

    Checkpoints from optax and from 0.2.0 hold float16 moments for float16 parameters. A loader rebuilds the tree that
    `init` gave around the stored arrays, and so calls this constructor. Without it Equinox would refuse the dtypes, and
    `flax.serialization` would go on in float16. Neither has any other hook. A step returns optax's own class.
    """

    __slots__ = ()

    def __new__(cls, count: jax.Array, mu: PyTree, nu: PyTree) -> Self:
        return super().__new__(cls, count, _widened(mu), _widened(nu))

    def __reduce__(self) -> tuple[type, tuple[PyTree, ...]]:
        """A pickle must not name a private class."""
        return optax.ScaleByAdamState, tuple(self)


def _widened(tree: PyTree) -> PyTree:
    """JAX builds trees around any kind of leaf, so all but float16 arrays pass untouched."""

    def widen(leaf: object) -> object:
        if isinstance(leaf, jax.Array | np.ndarray) and leaf.dtype == jnp.float16:
            return leaf.astype(jnp.float32)
        return leaf

    # A box around an array, such as a variable of Flax NNX, has an identity that a copy would lose.
    return jax.tree.map(widen, tree, is_leaf=lambda node: hasattr(type(node), "__jax_array__"))
