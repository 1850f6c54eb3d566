"""Integer arithmetic for plans."""

import numpy as np


def ceil_div[Number: (int, np.ndarray)](a: Number, b: int) -> Number:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def even_share(total: int, most: int) -> int:
    """The least share that covers `total` in as few rounds as `most` does, or as 1 does if `most` is less."""
    return ceil_div(total, ceil_div(total, max(1, most)))


def power_of_two(least: int) -> int:
    """The smallest that is at least `least`."""
    return 1 << max(0, least - 1).bit_length()
