"""What the instructions in `pallas_ops._pool.kernels.instructions` do."""

import numpy as np

from tests.support.interpreter.instructions import instruction


def _fields(block, words, dtype):
    """`[thread, field]`."""
    return np.stack([block.each(word).astype(np.uint32) for word in words], 1).view(dtype)


def _words(fields):
    return list(np.ascontiguousarray(fields).view(np.uint32).T)


def _larger(a, b):
    """Gives the canonical NaN, and +0 for zeros of both signs."""
    bits = np.dtype(f"u{a.itemsize}")
    x, y = a.astype(np.float32), b.astype(np.float32)
    larger = np.where(x == y, a.view(bits) & b.view(bits), np.where(x > y, a, b).view(bits))
    return np.where(np.isnan(x) | np.isnan(y), bits.type(np.iinfo(bits).max >> 1), larger)


@instruction
def maximum(block, *words, dtype):
    half = len(words) // 2
    return _words(_larger(_fields(block, words[:half], dtype), _fields(block, words[half:], dtype)))


@instruction
def choose(block, *operands, dtype):
    *words, where = operands
    half = len(words) // 2
    first, second = (
        [_fields(block, run[field::3], dtype) for field in range(3)] for run in (words[:half], words[half:])
    )
    moves_on = block.each(where)[:, None] & ~(first[1].astype(np.float32) >= second[0].astype(np.float32))
    bits = f"u{dtype.itemsize}"
    held, code = (np.where(moves_on, second[field].view(bits), first[field].view(bits)) for field in (1, 2))
    fields = map(_words, (_larger(first[0], second[0]), held, code))
    return [word for choice in zip(*fields, strict=True) for word in choice]


@instruction
def narrow(block, *words, bits):
    return _words(_fields(block, words, f"u{bits // 16}")[:, ::2])


@instruction
def add_matching(block, *operands, count, bits):
    totals, values = operands[:count], operands[count : 2 * count]
    wanted, *codes = (_fields(block, [word], f"u{bits // 8}") for word in operands[2 * count :])
    matches = np.concatenate([word == wanted for word in codes], 1).T
    return [np.where(matches[i], totals[i] + values[i], totals[i]) for i in range(count)]
