"""Puts a program of scalars into a kernel, as blocks of PTX. Importing this imports Pallas.

Every rounding is spelled out, which keeps the compiler from merging a product into a sum by itself.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from pallas_ops._core import simt
from pallas_ops._core.simt import Scalar
from pallas_ops._core.steps.program import DTYPES, Kind, Operation, Program

# An instruction by the kind of its last operand. Its operands follow its result.
_FLOAT = {"add": "add.rn", "sub": "sub.rn", "mul": "mul.rn", "fma": "fma.rn", "neg": "neg", "abs": "abs"}
_COMPARISONS = {"lt": "setp.lt", "le": "setp.le", "eq": "setp.eq"}
_INSTRUCTIONS: dict[Kind, dict[str, str]] = {
    "f32": {name: f"{code}.f32" for name, code in (_FLOAT | _COMPARISONS).items()}
    | {name: f"{name}.approx.ftz.f32" for name in ("ex2", "lg2", "rcp", "sqrt", "rsqrt")}
    | {
        "ne": "setp.neu.f32",  # true for NaN
        "div": "div.full.f32",
        "max": "max.NaN.f32",
        "min": "min.NaN.f32",
        "tanh": "tanh.approx.f32",
        "copysign": "copysign.f32",
        "floor": "cvt.rmi.f32.f32",
        "ceil": "cvt.rpi.f32.f32",
        "trunc": "cvt.rzi.f32.f32",
        "rint": "cvt.rni.f32.f32",
        "bitcast": "mov.b32",
    },
    "f64": {name: f"{code}.f64" for name, code in (_FLOAT | _COMPARISONS).items()}
    | {"ne": "setp.neu.f64", "rcp": "rcp.rn.f64", "rint": "cvt.rni.f64.f64"},
    "s32": {name: f"{name}.s32" for name in ("add", "sub", "div", "rem", "neg", "abs", "max", "min", "shr")}
    | {name: f"{name}.b32" for name in ("and", "or", "xor", "not", "shl")}
    | {name: f"{code}.s32" for name, code in _COMPARISONS.items()}
    | {"ne": "setp.ne.s32", "mul": "mul.lo.s32", "shr_logical": "shr.u32", "bitcast": "mov.b32"},
    "pred": {name: f"{name}.pred" for name in ("and", "or", "xor", "not")} | {"max": "or.pred", "min": "and.pred"},
}
_CONVERSIONS = {("f32", "s32"): "cvt.rn", ("s32", "f32"): "cvt.rzi", ("f32", "f64"): "cvt.rn", ("f64", "f32"): "cvt"}
_REGISTERS: dict[Kind, str] = {"f32": "b32", "s32": "b32", "f64": "b64", "pred": "pred"}


class Block(NamedTuple):
    """A piece of a program, by the numbers of its operations."""

    inputs: tuple[int, ...]
    operations: tuple[tuple[int, Operation], ...]
    results: tuple[int, ...]


def evaluate(program: Program, known: Mapping[int, Scalar], results: Sequence[int]) -> list[Scalar]:
    """The values of some operations, from those of earlier ones. It is one traced operation, however long."""
    wanted = tuple(number for number in dict.fromkeys(results) if number not in known)
    if not wanted:
        return [known[number] for number in results]
    needed = program.needed_for(wanted, given=known)
    inputs = tuple(number for number in needed if number in known)
    block = Block(inputs, tuple((n, program[n]) for n in needed if n not in known), wanted)
    code = _code(block, tuple(program[number].kind for number in inputs))
    dtypes = [DTYPES[program[number].kind] for number in wanted]
    values = simt.emit("block", code, dtypes, *(known[number] for number in inputs), pure=True, piece=block)
    found: dict[int, jax.Array] = dict(zip(wanted, values, strict=True))
    return [found[number] if number in found else known[number] for number in results]


@functools.lru_cache(maxsize=256)
def _code(block: Block, input_kinds: tuple[Kind, ...]) -> str:
    kinds = dict(zip(block.inputs, input_kinds, strict=True)) | {number: op.kind for number, op in block.operations}
    lines = [f".reg .{_REGISTERS[kind]} v{number};" for number, kind in kinds.items()]
    for place, number in enumerate(block.inputs, len(block.results)):
        lines.append(f"mov.{_REGISTERS[kinds[number]]} v{number}, ${place};")
    lines += [_line(number, operation, kinds) for number, operation in block.operations]
    lines += [f"mov.{_REGISTERS[kinds[number]]} ${place}, v{number};" for place, number in enumerate(block.results)]
    return " ".join(lines)


def _line(number: int, operation: Operation, kinds: Mapping[int, Kind]) -> str:
    name = operation.name
    kind = operation.kind
    result = f"v{number}"
    operands = [f"v{operand}" for operand in operation.operands]
    if name in ("constant", "zero"):
        bits = int.from_bytes(np.asarray(operation.constant).tobytes(), "little")
        return f"mov.{_REGISTERS[kind]} {result}, {bits:#x};"
    if name == "select":
        condition, if_true, if_false = operands
        if kind == "pred":
            return f"mov.pred {result}, {if_false}; @{condition} mov.pred {result}, {if_true};"
        return f"selp.{_REGISTERS[kind]} {result}, {if_true}, {if_false}, {condition};"
    source = kinds[operation.operands[-1]]
    code = f"{_CONVERSIONS[kind, source]}.{kind}.{source}" if name == "convert" else _INSTRUCTIONS[source][name]
    return f"{code} {', '.join([result, *operands])};"
