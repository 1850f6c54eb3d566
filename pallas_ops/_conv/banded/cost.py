"""Estimates the cycles of the banded kernel's plans. On an H100 it is within about 15%."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from pallas_ops._conv.banded.layout import BANK_VECTORS, Buffer
from pallas_ops._conv.banded.plan import BATCH_WORDS, BandedPlan, BlockWork, Tile
from pallas_ops._conv.cost import BANDED, MMA_CYCLES, blocks_cycles, partials_cycles, pass_cycles
from pallas_ops._conv.family import MMA_M, Goal
from pallas_ops._core.card import LINE_BYTES, RESERVED_BYTES, WARP, Card
from pallas_ops._core.integers import ceil_div

# Global memory
_SECTOR_BYTES = 32
_PIECE_WASTE = 10  # bytes lost for each contiguous piece of a tile
_SPLIT_SECTOR_SLOWDOWN = 1.1  # of a block that shares each sector with another
_SECTOR_WASTE = 1.8  # for stores of less than a sector, times the share of it that they leave out

# Loads in flight hold lines of the L1 cache, which has what shared memory leaves of their common space.
_LEAST_CACHE_BYTES = 28 * 1024
_CACHE_STEP_BYTES = 32 * 1024

# Cycles of a multiprocessor
_MMA_CYCLES = {(8, 0): 2.0, (9, 0): MMA_CYCLES, (10, 0): MMA_CYCLES}  # by compute capability
_SLOW_MMA_CYCLES = 6.0  # on the other cards, from their data sheets
_CACHE_LINE_CYCLES = 1.3
_BANK_CYCLES = 1.1
_INSTRUCTION_CYCLES = 0.57
_TABLE_WORD_CYCLES = 0.1

# Cycles that a warp waits
_BLOCK_WAIT = 480
_TILE_WAIT = 81
_LOAD_WAIT = 90
_CACHE_WAIT = 670  # each time that a tile's loads fill the L1 cache
_BYTE_WAIT = 0.054  # for each byte of a tile that nothing hides
_TASK_WAIT = 48
_INSTRUCTION_WAIT = 2.4
_TABLE_WORD_WAIT = 180
_DIAGONAL_WAIT = 500  # to sum the diagonals of one row of taps

# Instructions of a warp, beside its accesses and products
_ATOM_INSTRUCTIONS = 5.4
_TAP_ROW_INSTRUCTIONS = 0.53
_RUN_INSTRUCTIONS = 9.6
_FRAGMENT_INSTRUCTIONS = 6  # to round and store a fragment of targets


class _Demand(NamedTuple):
    """What one step of a tile, a copy or the products, asks of a multiprocessor."""

    memory: float  # cycles of shared memory and the L1 cache
    instructions: float  # of all the warps
    products: float = 0
    tasks: int = 0  # that the warps share out whole. A copy has none, since all take an equal part.


class _Transfer(NamedTuple):
    """A tile's way between an array and its buffer."""

    buffer: Buffer
    bytes: int
    piece_bytes: int  # that are contiguous in the array
    cache_lines: float

    @classmethod
    def of(cls, buffer: Buffer) -> "_Transfer":
        view = buffer.view
        array = buffer.array
        piece_bytes = array.dtype.itemsize
        for size, whole in zip(view.to_copy_order(buffer.size), view.to_copy_order(array.shape), strict=True):
            piece_bytes *= min(size, whole)
            # In a swapped view, the axis after the channels is not the next one in memory.
            if size < whole or (view.is_swapped and not view.conv.channels_first):
                break
        tile_bytes = math.prod(map(min, buffer.size, array.shape)) * array.dtype.itemsize
        return cls(buffer, tile_bytes, piece_bytes, tile_bytes / min(LINE_BYTES, piece_bytes))

    def demand(self, warp_rounds: int) -> _Demand:
        """`warp_rounds` is how often, in all, a warp copies 32 atoms."""
        shared_accesses = warp_rounds * self.buffer.atom.channel
        memory = max(shared_accesses, self.bytes / LINE_BYTES) * _BANK_CYCLES + self.cache_lines * _CACHE_LINE_CYCLES
        return _Demand(memory, warp_rounds * (_ATOM_INSTRUCTIONS + self.buffer.atom_words) + shared_accesses)

    def traffic(self, *, is_store: bool) -> float:
        """What a pass moves of the whole array, or costs as much as moving."""
        array = self.buffer.array
        sector_waste = _SECTOR_WASTE * max(0, _SECTOR_BYTES / self.piece_bytes - 1) if is_store else 0
        return math.prod(array.shape) * array.dtype.itemsize * (1 + _PIECE_WASTE / self.piece_bytes + sector_waste)


def _bank_conflicts(tile: Tile) -> int:
    """How many of 8 consecutive lines read their sources from the same banks."""
    vectors_apart = tile.line.step // tile.chunk if tile.row_lines > 1 else tile.view.rows.down
    return math.gcd(vectors_apart, BANK_VECTORS)


def _target_demand(tile: Tile, tasks: int, runs_at_once: int) -> _Demand:
    band = tile.target_band
    tap_rows = tile.view.tap_rows
    # For one run and one row of taps. A product takes two patches, and an `ldmatrix` the sources of two.
    products = len(band.patches) / 2
    table_words = len(band.offsets) / runs_at_once
    loads = len(band.sources) / 2 + 2 * table_words
    banks = 2 * len(band.sources) * _bank_conflicts(tile) + table_words

    instructions = tap_rows * (products + loads + _TAP_ROW_INSTRUCTIONS) + _RUN_INSTRUCTIONS
    instructions += _FRAGMENT_INSTRUCTIONS * tile.fragments
    memory = (tap_rows * banks + tile.fragments * tile.view.conv.dtype.itemsize) * _BANK_CYCLES
    runs = tasks * runs_at_once
    return _Demand(runs * memory, runs * instructions, runs * tap_rows * products, tasks)


def _gradient_demand(tile: Tile, runs: int, tap_row_pairs: int) -> _Demand:
    band = tile.gradient_band
    itemsize = tile.view.conv.dtype.itemsize
    # For one run and one pair of rows of taps. In float32, four loads do the work of one `ldmatrix`.
    products = len(band.patches)
    loads = len(band.sources) * (4 if itemsize == 4 else 1)
    banks = 4 * len(band.sources) * _bank_conflicts(tile)

    instructions = tap_row_pairs * (products + loads + _TAP_ROW_INSTRUCTIONS) + _RUN_INSTRUCTIONS
    memory = (tap_row_pairs * banks + tile.fragments * itemsize) * _BANK_CYCLES
    return _Demand(runs * memory, runs * instructions, runs * tap_row_pairs * products, tasks=runs)


def _waiting(demands: Sequence[_Demand], warps: int) -> float:
    """How long the busiest warp takes over a tile, if it has its scheduler to itself."""
    cycles: float = _TILE_WAIT
    for demand in demands:
        tasks = ceil_div(demand.tasks, warps)
        share = tasks / demand.tasks if demand.tasks else 1 / warps
        cycles += tasks * _TASK_WAIT + demand.instructions * share * _INSTRUCTION_WAIT
    return cycles


class BlockCycles(NamedTuple):
    """What the plans of one `BlockWork` share."""

    resident: int  # the blocks that fit on a multiprocessor
    tile_busy: float  # for which a tile keeps it busy
    tile_time: float  # that a tile takes, apart from stalls on global memory
    load_stall: float  # on a tile's loads
    cache_share: float  # of the L1 cache, that a tile's loads fill
    setup_busy: float
    setup_time: float


class Estimator:
    """For the plans with one tile. A planner ranks thousands, so whatever some of them share is computed once."""

    def __init__(self, card: Card, tile: Tile, goal: Goal) -> None:
        self.card = card
        self.tile = tile
        self.goal = goal
        sources = _Transfer.of(tile.sources)
        targets = _Transfer.of(tile.targets)
        self._loads = [sources, targets] if goal.gradient else [sources]
        self._stores = [targets] if goal.target else []
        self._slowdown = _SPLIT_SECTOR_SLOWDOWN if sources.piece_bytes < _SECTOR_BYTES else 1
        traffic = [load.traffic(is_store=False) for load in self._loads]
        traffic += [store.traffic(is_store=True) for store in self._stores]
        self._moved_bytes = tile.view.conv.copies * sum(traffic)

    def _busy(self, demands: Sequence[_Demand]) -> float:
        """Memory, the tensor cores and the schedulers work side by side."""
        memory, instructions, products, _ = map(sum, zip(*demands, strict=True))
        mma_cycles = _MMA_CYCLES.get(self.card.capability, _SLOW_MMA_CYCLES)
        return math.hypot(memory, products * mma_cycles, instructions * _INSTRUCTION_CYCLES)

    def block_cycles(self, work: BlockWork) -> BlockCycles:
        card = self.card
        tile = self.tile
        demands = [
            transfer.demand(transfer.buffer.thread_layout(work.threads).rounds * work.warps)
            for transfer in self._loads + self._stores
        ]
        if self.goal.target:
            demands.append(_target_demand(tile, work.target_tasks, work.runs_at_once))
        if self.goal.gradient:
            runs = work.gradient_runs * work.warp_channels * work.warps
            demands.append(_gradient_demand(tile, runs, work.tap_row_pairs))
        busy = self._busy(demands)

        resident = work.resident(card)
        unused_bytes = card.shared_bytes + 2 * RESERVED_BYTES - resident * (work.shared_bytes + RESERVED_BYTES)
        cache_bytes = _LEAST_CACHE_BYTES + unused_bytes // _CACHE_STEP_BYTES * _CACHE_STEP_BYTES
        loading = _LOAD_WAIT + sum(load.bytes for load in self._loads) * _BYTE_WAIT
        table_words = work.region_bytes.table / 4
        setup_time = _BLOCK_WAIT + table_words / work.threads * _TABLE_WORD_WAIT
        if work.loads_ahead:  # The products hide the loads of every tile but the first.
            load_stall = 0.0
            setup_time += loading
        else:
            load_stall = loading + (ceil_div(work.tile_words, BATCH_WORDS) - 1) * _LOAD_WAIT
        if self.goal.gradient:
            setup_time += 2 * work.warp_channels * work.tap_row_pairs * _DIAGONAL_WAIT
        return BlockCycles(
            resident,
            tile_busy=busy,
            tile_time=math.hypot(busy, _waiting(demands, work.warps)),
            load_stall=load_stall,
            cache_share=sum(load.cache_lines for load in self._loads) * LINE_BYTES / cache_bytes,
            setup_busy=table_words * _TABLE_WORD_CYCLES,
            setup_time=setup_time,
        )

    def cycles(self, plan: BandedPlan, block: BlockCycles) -> float:
        card = self.card
        conv = self.tile.view.conv
        blocks = math.prod(plan.block_grid)
        resident = min(block.resident, ceil_div(blocks, card.multiprocessors))
        cache_fillings = resident * block.cache_share
        if plan.work.loads_ahead:
            cache_fillings -= 1  # One cache full of loads is in flight during the products.
        stall = max(block.load_stall, cache_fillings * _CACHE_WAIT)

        busy = plan.iterations * block.tile_busy + block.setup_busy
        time = plan.iterations * (block.tile_time + stall) + block.setup_time
        waiting = math.sqrt(max(0, time**2 - busy**2))  # so that a block that is alone takes `time`
        running = blocks_cycles(card, blocks, resident=resident, busy=busy, waiting=waiting) * self._slowdown
        summing = partials_cycles(card, conv, plan.partials) if self.goal.gradient else 0
        return pass_cycles(card, conv, BANDED, running=running, moved_bytes=self._moved_bytes, serial=summing)

    def floor(self) -> float:
        """No plan with this tile takes less. It counts no waits, no setup, and no idle thread or multiprocessor."""
        card = self.card
        tile = self.tile
        conv = self.tile.view.conv
        demands = [
            transfer.demand(ceil_div(math.prod(transfer.buffer.atoms), WARP)) for transfer in self._loads + self._stores
        ]
        if self.goal.target:
            # Two runs at once load the band half as often, but may leave one run empty. This takes the best of both.
            runs = tile.channels * ceil_div(tile.lines, MMA_M)
            demands.append(_target_demand(tile, runs, 1) if tile.lines <= MMA_M else _target_demand(tile, runs // 2, 2))
        if self.goal.gradient:
            runs = tile.channels * ceil_div(tile.lines, tile.gradient_run)
            demands.append(_gradient_demand(tile, runs, ceil_div(tile.view.tap_rows, 2)))
        tiles = tile.channel_tiles * tile.count * conv.copies
        running = tiles * self._busy(demands) / card.multiprocessors * self._slowdown
        return pass_cycles(card, conv, BANDED, running=running, moved_bytes=self._moved_bytes)
