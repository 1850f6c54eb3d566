"""Evaluates a kernel's jaxpr for all threads of a block at once, and schedules the blocks."""

import functools
import inspect
import itertools
import math

import numpy as np
from jax._src import source_info_util
from jax.extend.core import Literal

from pallas_ops._core.card import H100, WARP, WARPGROUP
from pallas_ops._core.simt.pointer import AddressOf
from tests.support.interpreter.block import ARRAY_SPACING, Block
from tests.support.interpreter.instructions import INSTRUCTIONS
from tests.support.interpreter.memory import SHARED_BASE, GlobalArray, KernelError


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


ELEMENTWISE = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "convert_element_type": lambda x: x,
    "div": _divide,
    "eq": np.equal,
    "exp": np.exp,
    "exp2": np.exp2,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "log": np.log,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "rem": np.fmod,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": lambda which, no, yes: np.where(which, yes, no),
    "shift_left": np.left_shift,
    "shift_right_arithmetic": lambda x, n: x.astype(np.int32) >> n.astype(np.int32),
    "shift_right_logical": lambda x, n: x.astype(np.uint32) >> n.astype(np.uint32),
    "sign": np.sign,
    "sqrt": np.sqrt,
    "square": np.square,
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}


def _evaluate(block, jaxpr, args):
    """A generator that returns the jaxpr's results. It yields False while it waits, and True when it has gone on."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], args, strict=True))

    def read(atom):
        return np.asarray(atom.val).astype(atom.aval.dtype) if type(atom) is Literal else values[atom]

    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, [read(atom) for atom in eqn.invars]
        if name in ELEMENTWISE:
            results = [np.asarray(ELEMENTWISE[name](*operands)).astype(eqn.outvars[0].aval.dtype, copy=False)]
        elif name == "bitcast_convert_type":
            if operands[0].dtype.kind in "iu" and eqn.params["new_dtype"].kind in "iu":
                raise KernelError("Mosaic GPU keeps the signedness through a bitcast between integers: use astype")
            results = [operands[0].view(eqn.params["new_dtype"])]
        elif name == "axis_index":
            results = [np.int32(block.axes[eqn.params["axis_name"]])]
        elif name.startswith("inline_mgpu"):
            results = yield from _instruction(block, eqn, operands)
        else:
            results = yield from CONTROL_FLOW[name](block, *operands, **eqn.params)
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _instruction(block, eqn, operands):
    function = eqn.params["mgpu_fn"]
    if isinstance(function, AddressOf):
        return operands[0]
    try:
        results = INSTRUCTIONS[function.name](block, *operands, **dict(function.options))
        if inspect.isgenerator(results):
            yield True
            results = yield from _waiting(results)
    except KernelError as error:
        raise KernelError(f"{error}\n  in block {block.number}, {_kernel_line(eqn)}") from None
    return results or []


def _waiting(instruction):
    while True:
        try:
            next(instruction)
        except StopIteration as end:
            return end.value
        yield False


def _kernel_line(eqn):
    frames = (f for f in source_info_util.user_frames(eqn.source_info.traceback) if "/simt/" not in f.file_name)
    return " < ".join(f"{f.file_name}:{f.start_line}" for f in itertools.islice(frames, 3))


def _masked(block, mask, jaxpr, args, otherwise):
    """Evaluates `jaxpr` in the threads of `mask`. The others keep the values in `otherwise`."""
    outer, block.active = block.active, mask
    results = yield from _evaluate(block, jaxpr, args)
    block.active = outer
    if otherwise is None or (mask == outer).all():
        return results
    return [np.where(mask, new, old) for new, old in zip(results, otherwise, strict=True)]


def _cond(block, index, *args, branches, **_):
    results = None
    for number, branch in enumerate(branches):
        if (mask := block.active & (index == number)).any():
            results = yield from _masked(block, mask, branch, args, results)
    return results


def _while(block, *args, cond_jaxpr, body_jaxpr, cond_nconsts, body_nconsts):
    constants = cond_nconsts + body_nconsts
    carry, mask = args[constants:], block.active
    while True:
        (more,) = yield from _evaluate(block, cond_jaxpr, [*args[:cond_nconsts], *carry])
        if not (mask := mask & more).any():
            return carry
        carry = yield from _masked(block, mask, body_jaxpr, [*args[cond_nconsts:constants], *carry], carry)


def _scan(block, *args, jaxpr, length, **_):
    """Only `fori_loop` makes scans in kernels, so there are no stacked operands or results."""
    split = len(args) - len(jaxpr.out_avals)
    carry = args[split:]
    for _ in range(length):
        carry = yield from _evaluate(block, jaxpr, [*args[:split], *carry])
    return carry


def _run_scoped(block, *args, jaxpr, **_):
    return _evaluate(block, jaxpr, [*args, [np.int32(SHARED_BASE)]])


CONTROL_FLOW = {
    "cond": _cond,
    "while": _while,
    "scan": _scan,
    "run_scoped": _run_scoped,
    "jit": lambda block, *args, jaxpr, **_: _evaluate(block, jaxpr, args),
}


def _schedule(jaxpr, refs, clusters):
    """Runs each block until it has to wait, so that blocks drift as far apart as their barriers allow.

    Another cluster starts only when all that have started are waiting, as on a card that is nearly full.
    """
    running = {}
    while True:
        progressed = False
        for block, steps in list(running.items()):
            for went_on in steps:
                progressed |= went_on
                if not went_on:
                    break
            else:
                block.finished = progressed = True
                del running[block]
        if not progressed:
            blocks = next(clusters, None) if len(running) < H100.largest_team else None
            if blocks is None and running:
                raise KernelError("deadlock: every block that can run is waiting")
            if blocks is None:
                return
            running |= {block: _evaluate(block, jaxpr, refs) for block in blocks}


def run_grid(jaxpr, mesh, inputs, output_types, aliases):
    """Runs a kernel on NumPy arrays and returns its outputs. `aliases` maps inputs to the outputs that reuse them."""
    arrays = [GlobalArray(i, x.shape, x.dtype, x, i in aliases) for i, x in enumerate(inputs)]
    reused = {output: arrays[source] for source, output in aliases.items()}
    for i, t in enumerate(output_types):
        arrays.append(reused.get(i) or GlobalArray(len(arrays), t.shape, t.dtype, None, True))
    refs = [[np.int32(0), np.int32((i + 1) * ARRAY_SPACING >> 32)] for i in range(len(arrays))]
    (scope,) = (eqn for eqn in jaxpr.eqns if eqn.primitive.name == "run_scoped")
    shared_bytes = scope.params["jaxpr"].invars[-1].aval.size
    size, count = mesh.num_threads * WARPGROUP, math.prod(mesh.cluster)

    def clusters():
        for number, position in reversed(list(enumerate(np.ndindex(*mesh.grid)))):  # A GPU promises no order.
            blocks, clocks = [], np.eye(count * size // WARP, dtype=np.int32)
            make = functools.partial(Block, size=size, cluster=blocks, clocks=clocks, arrays=arrays)
            for rank in range(count):
                axes = dict(zip(mesh.grid_names, position, strict=True), rank=rank)
                blocks.append(make(number * count + rank, axes, rank=rank))
                blocks[-1].allocate(shared_bytes)
            yield blocks

    with np.errstate(all="ignore"):
        _schedule(jaxpr, refs, clusters())
    return [array.array() for array in arrays[len(inputs) :]]
