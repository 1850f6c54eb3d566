"""Integer arithmetic for plans."""

from typing import Any


def ceil_div(a: Any, b: int) -> Any:
    """`a` is an int, or a NumPy array of them."""
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple
