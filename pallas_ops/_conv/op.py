"""Binds the convolution kernels to JAX's transforms."""

from typing import Any

from pallas_ops._core import path


def use_kernels(name: str, implementation: Any, settings: Any, x: Any, kernel: Any, operands: Any = None) -> bool:
    return path.use_kernels(name, implementation, operands or [x, kernel], limit="there are no convolution kernels yet")


def apply(*args: Any) -> Any:
    raise NotImplementedError
