"""What the blocks of `pallas_ops._core.steps.ptx` do, after the PTX manual. Approximate instructions are exact here."""

import numpy as np

from pallas_ops._core.steps.program import DTYPES
from tests.support.interpreter.instructions import INSTRUCTIONS, _flushed


def _fma(a, b, c):
    wide = np.float64 if c.dtype == np.float32 else np.longdouble
    if wide is np.longdouble:  # Its 64 bits do not hold the product of two doubles, so that is split first.
        high = np.ldexp(np.rint(np.ldexp(np.frexp(a)[0], 26)), np.frexp(a)[1] - 26)
        return high.astype(wide) * b + c + (a - high).astype(wide) * b
    return a.astype(wide) * b + c


def _divide(a, b):
    if a.dtype.kind == "f":
        return a / b
    a, b = a.astype(np.int64), np.where(b == 0, 1, b)
    return (a - np.fmod(a, b)) // b


def _shift(function, x, amount, dtype):
    return function(x.astype(dtype).astype(np.int64), np.minimum(amount.astype(np.uint32), 32).astype(np.int64))


OPERATIONS = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "fma": _fma,
    "div": _divide,
    "rem": lambda a, b: np.fmod(a.astype(np.int64), np.where(b == 0, 1, b)),
    "neg": np.negative,
    "abs": np.abs,
    "max": np.maximum,
    "min": np.minimum,
    "lt": np.less,
    "le": np.less_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": lambda x, amount: _shift(np.left_shift, x, amount, np.int32),
    "shr": lambda x, amount: _shift(np.right_shift, x, amount, np.int32),
    "shr_logical": lambda x, amount: _shift(np.right_shift, x, amount, np.uint32),
    "select": np.where,
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rint": np.rint,
    "tanh": np.tanh,
    "ex2": lambda x: _flushed(np.exp2(x)),
    "lg2": lambda x: np.log2(_flushed(x)),
    "sqrt": lambda x: np.sqrt(_flushed(x)),
    "rsqrt": lambda x: 1 / np.sqrt(_flushed(x).astype(np.float64)),
    "rcp": lambda x: _flushed(1 / _flushed(x)) if x.dtype == np.float32 else 1 / x,
}


def _evaluate(operation, operands):
    dtype = DTYPES[operation.kind]
    if not operands:
        return np.asarray(operation.constant)
    if operation.name == "bitcast":
        return operands[0].view(dtype)
    if operation.name == "convert":
        (x,) = operands
        if dtype is np.int32:
            x = np.clip(np.nan_to_num(x.astype(np.float64)), -(2**31), 2**31 - 1)
        return np.asarray(x).astype(dtype)
    return np.asarray(OPERATIONS[operation.name](*operands)).astype(dtype, copy=False)


def _block(block, *inputs, piece):
    values = dict(zip(piece.inputs, map(np.asarray, inputs), strict=True))
    for number, operation in piece.operations:
        values[number] = _evaluate(operation, [values[operand] for operand in operation.operands])
    return [values[number] for number in piece.results]


INSTRUCTIONS["block"] = _block
