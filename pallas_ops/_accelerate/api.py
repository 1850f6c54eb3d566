"""The public face of `accelerate`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax

from pallas_ops._accelerate.trace import with_our_convolutions
from pallas_ops._accelerate.variables import Variables


def accelerate[**P, R](fun: Callable[P, R]) -> Callable[P, R]:
    """Returns `fun`, with `pallas_ops.conv_general_dilated` in the place of each convolution of lax's that it traces.

    Any library may make the call, at any depth of `jit`, `scan`, `cond`, `while_loop`, `checkpoint`, `custom_jvp`,
    `custom_vjp` and `shard_map`. Nothing global is patched. Take gradients outside: `jax.grad(accelerate(loss))`.

    Args:
      fun: A pure function. Its arguments and results are pytrees, and leaves that are not arrays pass through as they
        are.

    Example:
      >>> def blur(x):
      ...     return jax.lax.conv_general_dilated(x, jnp.ones((64, 1, 7, 7)), (1, 1), "SAME", feature_group_count=64)
      >>> with pallas_ops.options(card="H100"):
      ...     [row.path for row in pallas_ops.explain(accelerate(blur))(jnp.ones((8, 64, 28, 28)))]
      ['mosaic']
    """
    if not callable(fun):
        raise TypeError(f"fun must be callable, but got {type(fun).__name__}.")

    # `fun` may be a module, or a method of one, with variables of its own.
    tree: Any = jax.tree_util.Partial(fun.__func__, fun.__self__) if inspect.ismethod(fun) else fun

    @functools.wraps(fun, updated=())  # A module's or a jitted function's attributes would bypass the replacement.
    def fast(*args: P.args, **kwargs: P.kwargs) -> R:
        variables = Variables()

        def call() -> R:
            own_fun, own_args, own_kwargs = variables.inward((tree, args, kwargs))
            return own_fun(*own_args, **own_kwargs)

        return variables.outward(with_our_convolutions(call))

    return fast
