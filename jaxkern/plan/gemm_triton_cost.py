"""Chooses the Triton product's tile by an estimate of its time, in SM cycles.

Rates are rounded from each architecture's published figures. The weights are rounded from a least-squares fit to
timings on an H200, and serve for all.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from jaxkern.plan.arithmetic import ceil_div, round_up
from jaxkern.plan.gemm_operands import fold_batch
from jaxkern.plan.gemm_triton import (
    TritonTile,
    copied_operands,
    count_tiles,
    multiplies_from_shared_memory,
    part_steps,
    shared_bytes,
    stage_bytes,
)
from jaxkern.plan.hopper import row_padding
from jaxkern.plan.problem import GemmProblem
from jaxkern.plan.sum_parts import parts_array
from jaxkern.plan.target import Target
from jaxkern.plan.triton_launch import WARP_THREADS

# Rows, columns and warps. No thread has over 128 accumulators.
_SHAPES = ((128, 256, 8), (256, 128, 8), (128, 128, 8), (128, 128, 4), (128, 64, 4), (64, 128, 4), (64, 64, 4))
_SKINNY_SHAPES = ((32, 128, 4), (32, 64, 4), (16, 128, 4), (16, 64, 4))
_MOST_SKINNY_ROWS = 128
_DEPTH_BYTES = (64, 128, 256)
_SWIZZLE_BYTES = 128  # Products that read shared memory are at their best with rows of this length.
_STAGES = (3, 4, 5)
_PARTS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
_MIN_STEPS_IN_A_PART = 4
_MAX_SPLIT_WAVES = 4  # Bounds the float32 parts to a few tiles for each SM, whatever the problem's size.
_SM_REGISTERS, _THREAD_REGISTERS = 65536, 255
_ADDRESS_REGISTERS, _OTHER_REGISTERS = 24, 48
_INVARIANT_ROWS = 512  # Between decoding and prefill, since one tile must serve both.


@dataclass(frozen=True)
class _Rates:
    """For each cycle of an SM: multiply-adds on 16-bit tensor cores and in float32, and its share of bytes."""

    tensor: int
    scalar: int
    l2: float
    dram: float


_RATES = {"sm_80": _Rates(1024, 64, 36, 12), "sm_90": _Rates(2048, 128, 64, 13), "sm_100": _Rates(4096, 128, 80, 26)}
_OTHER_RATES = _Rates(512, 128, 24, 2.5)  # Cards with graphics memory, such as the L40S.


@dataclass(frozen=True)
class Weights:
    shared_bytes_per_cycle: float = 115.0
    l2: float = 1.15
    load_latency: float = 700.0
    step: float = 20.0
    # The epilogue, for each element of the tile.
    store: float = 0.15
    unaligned_store: float = 0.05
    activation: float = 0.1
    residual: float = 0.09
    # A CTA's start, before its first product.
    cta_start: float = 800.0
    launch: float = 1200.0
    kilobyte_of_parts: float = 0.9


WEIGHTS = Weights()


def _registers(problem: GemmProblem, target: Target, tile: TritonTile) -> int:
    """Of a thread: accumulators, and either a step's operands or what the epilogue holds beside them."""
    threads = tile.warps * WARP_THREADS
    operands = 0
    if not multiplies_from_shared_memory(problem, target, tile.rows):
        operands = stage_bytes(problem, tile) * (4 if problem.full_precision else 1)
        operands += 4 * _ADDRESS_REGISTERS * threads
    halves = bool(problem.residual or row_padding(problem.out)) * (1 + problem.return_preactivation)
    elements = tile.rows * tile.columns
    return (elements + max(operands // 4, elements * halves // 2)) // threads + _OTHER_REGISTERS


def _resident_ctas(problem: GemmProblem, target: Target, tile: TritonTile) -> int:
    by_registers = _SM_REGISTERS // (_registers(problem, target, tile) * tile.warps * WARP_THREADS)
    return min(by_registers, target.shared_bytes // shared_bytes(problem, target, tile))


def candidate_tiles(problem: GemmProblem, target: Target, *, may_split: bool = True) -> Iterator[TritonTile]:
    shapes = (*_SHAPES, *_SKINNY_SHAPES * (problem.m <= _MOST_SKINNY_ROWS))
    depths = _DEPTH_BYTES[:1] if problem.full_precision else _DEPTH_BYTES  # Scalar products hold a step in registers.
    for (rows, columns, warps), depth_bytes, stages in itertools.product(shapes, depths, _STAGES):
        tile = TritonTile(rows, columns, depth_bytes // problem.a.itemsize, warps, stages)
        if depth_bytes < _SWIZZLE_BYTES and multiplies_from_shared_memory(problem, target, rows):
            continue
        tiles, variants = count_tiles(problem, tile), [tile]
        if tiles > target.sm_count and target.arch == "sm_90" and multiplies_from_shared_memory(problem, target, rows):
            variants.append(replace(tile, persistent=True))
        if tiles < target.sm_count and may_split:
            steps = part_steps(problem, tile)
            most = min(steps // _MIN_STEPS_IN_A_PART, _MAX_SPLIT_WAVES * target.sm_count // tiles)
            counts = {ceil_div(steps, ceil_div(steps, parts)) for parts in _PARTS if parts <= most}  # None is empty.
            variants += (replace(tile, parts=parts) for parts in sorted(counts))
        for variant in variants:
            if _registers(problem, target, variant) <= _THREAD_REGISTERS and _resident_ctas(problem, target, variant):
                yield variant


def _slowest(*cycles: float) -> float:
    """A soft maximum: units that are nearly as busy as the busiest get in its way."""
    return float(sum(each**5 for each in cycles) ** (1 / 5))


def _step_cycles(problem: GemmProblem, target: Target, tile: TritonTile, resident: int, weights: Weights) -> float:
    """What a step of one CTA adds to its SM's time."""
    rates, loaded = _RATES.get(target.arch, _OTHER_RATES), stage_bytes(problem, tile)
    rate = rates.scalar if problem.full_precision else rates.tensor * 2 / problem.a.itemsize
    if multiplies_from_shared_memory(problem, target, tile.rows):  # Each product of 64 rows reads both operands.
        read = tile.rows // 64 * (64 + tile.columns) * tile.depth * problem.a.itemsize
    else:  # Each warp reads the edges of its own part, which is about square.
        read = 2 * (tile.rows * tile.columns * tile.warps) ** 0.5 * tile.depth * problem.a.itemsize
    shared = (loaded + read) / weights.shared_bytes_per_cycle
    latency = weights.load_latency / ((tile.stages - 1) * resident)
    tiles = count_tiles(problem, tile)
    l2 = weights.l2 * loaded / rates.l2 * tiles / round_up(tiles, target.sm_count)  # Idle SMs leave their share.
    arithmetic = tile.rows * tile.columns * tile.depth / rate
    return _slowest(arithmetic, shared, l2, latency) + weights.step / resident


def _epilogue_cycles(problem: GemmProblem, tile: TritonTile, weights: Weights) -> float:
    store = weights.store + weights.unaligned_store * (row_padding(problem.out) > 0)
    if tile.parts > 1:
        return tile.rows * tile.columns * 2 * store
    each = store * problem.out.itemsize / 2 * (1 + problem.return_preactivation)
    each += weights.activation * bool(problem.activation) + weights.residual * bool(problem.residual)
    return tile.rows * tile.columns * each


def estimate_cycles(problem: GemmProblem, target: Target, tile: TritonTile, weights: Weights = WEIGHTS) -> float:
    turns = ceil_div(count_tiles(problem, tile), target.sm_count)
    resident = 1 if tile.persistent else min(turns, _resident_ctas(problem, target, tile))
    main_loop = part_steps(problem, tile) * _step_cycles(problem, target, tile, resident, weights)
    # CTAs that share an SM hide each other's starts and epilogues.
    starts = 1 if tile.persistent else turns / resident
    busy = turns * (main_loop + _epilogue_cycles(problem, tile, weights) / resident) + starts * weights.cta_start

    bandwidth = _RATES.get(target.arch, _OTHER_RATES).dram * target.sm_count
    traffic = sum(array.bytes for array in (problem.a, problem.b, problem.residual, problem.out) if array)
    cycles = _slowest(busy, traffic / bandwidth)
    for array in itertools.compress((problem.a, problem.b), copied_operands(problem, target, tile)):
        cycles += weights.launch + 2 * array.bytes / bandwidth
    if tile.parts > 1:
        cycles += weights.launch + weights.kilobyte_of_parts * parts_array(tile.parts, problem.out).bytes / 1024
    return cycles


@functools.lru_cache(maxsize=1024)
def best_tile(problem: GemmProblem, target: Target, *, invariant: bool = False) -> TritonTile:
    """With `invariant`, k is never split, and the tile depends on neither the rows nor the batch."""
    problem = _with_nominal_rows(problem) if invariant else fold_batch(problem)
    tiles = candidate_tiles(problem, target, may_split=not invariant)
    return min(tiles, key=lambda tile: estimate_cycles(problem, target, tile))


def _with_nominal_rows(problem: GemmProblem) -> GemmProblem:
    a_shape = (problem.k, _INVARIANT_ROWS) if problem.transpose_a else (_INVARIANT_ROWS, problem.k)
    out_shape = (_INVARIANT_ROWS, problem.n)
    return replace(
        problem,
        a=replace(problem.a, shape=a_shape),
        b=replace(problem.b, shape=problem.b.shape[-2:]),
        residual=problem.residual and replace(problem.residual, shape=out_shape),
        out=replace(problem.out, shape=out_shape),
    )
