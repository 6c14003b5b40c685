"""Chooses a skinny product's tile on Hopper by an estimate of its time, in the same SM cycles as `gemm_cost.py`.

Every tile reads B once from DRAM. They differ in how evenly the SMs share that, how often A is read again from the L2,
and what is left to do after the last byte. The weights began as a least-squares fit to 260 tiles timed on an H200.
Those of lines, rereading and large clusters were then set by hand, since few tiles that left SMs idle were timed.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from jaxkern.plan import hopper
from jaxkern.plan.arithmetic import ceil_div, round_up
from jaxkern.plan.gemm_cost import dram_cycles, slowest
from jaxkern.plan.gemm_operands import fold_batch
from jaxkern.plan.gemm_skinny_sm90 import (
    MAX_COLUMNS,
    PIECE_ROWS,
    SkinnyTile,
    has_registers_for_two,
    operands,
    overhang_bytes,
    tile_counts,
)
from jaxkern.plan.hopper import MMA_ROWS, PANEL_COLUMNS, PANEL_ROW_BYTES
from jaxkern.plan.problem import GemmProblem
from jaxkern.plan.target import Target

_DEPTHS = (64, 128, 256)
_MAX_PARTS = 8  # The largest cluster that every Hopper card takes.
_MIN_STAGES, _MAX_STAGES = 3, 16
_ROOM_FOR_BARRIERS = 512
_USEFUL_RING_BYTES = 112 << 10  # Of one SM.


@dataclass(frozen=True)
class Weights:
    """Cycles for each unit of what a CTA does."""

    # A step of the main loop, for each 128 bytes.
    l2_line: float = 1.3
    dram_line: float = 1.2  # More, for the first CTA to read it.
    shared_line: float = 0.7
    # Latencies that a step may not be able to hide.
    step: float = 150.0
    load_latency: float = 1400.0
    # Tiles are ranked for memory as fast as an H200's, which costs nothing where it is slower.
    dram_share: float = 0.74
    # DRAM loses the time of this many bytes at each jump to another row of B.
    bytes_per_run: float = 2.0
    # The share that it loses when several tiles of rows read B, and drift apart.
    rereading: float = 0.17
    # Likewise for a ring that holds twice what it needs. Its last loads queue behind those of other SMs.
    overfilling: float = 0.02
    # And for clusters of more than two, which load the GPCs unevenly.
    large_clusters: float = 0.03
    # After the last step.
    piece: float = 25.0
    activation_of_a_piece: float = 60.0
    exchange: float = 650.0
    sent_line: float = 6.0
    # The whole launch, and each CTA that has to wait for another to leave its SM.
    start: float = 3200.0
    restart: float = 2400.0


WEIGHTS = Weights()


def cluster_slots(target: Target, size: int) -> int:
    """How many clusters run at once with an SM for each CTA.

    A cluster lies within one GPC, and which SMs a GPC lacks differs from card to card. Pairs always fit. For larger
    clusters this counts on two GPCs of 18 SMs, the others of 16 or fewer, and 8 SMs that they cannot use at all.
    """
    if size <= 2:
        return target.sm_count // size
    whole, rest = divmod(max(0, target.sm_count - 8 - 2 * 18), 16)
    return 2 * (18 // size) + whole * (16 // size) + rest // size


def _even_sizes(extent: int, step: int, largest: int) -> list[int]:
    """For each count of tiles, the smallest size that covers the extent."""
    counts = {ceil_div(extent, size) for size in range(step, largest + 1, step)}
    return sorted({round_up(ceil_div(extent, count), step) for count in counts})


def candidate_tiles(
    problem: GemmProblem, target: Target, *, invariant: bool = False
) -> Iterator[tuple[SkinnyTile, int]]:
    """Each with the number of its CTAs that an SM holds.

    An `invariant` tile issues the very products that the dense kernel does: all of k in order, and no further zeros.
    """
    heights = {round_up(ceil_div(problem.m, count), PIECE_ROWS) for count in (1, 2, 4)}
    widths = _even_sizes(problem.n, 8 if problem.transpose_b else PANEL_COLUMNS, MAX_COLUMNS)
    depths = [depth for depth in _DEPTHS if not invariant or round_up(problem.k, PANEL_COLUMNS) % depth == 0]
    for rows, columns, depth in itertools.product(sorted(heights, reverse=True), widths, depths):
        whole, steps = SkinnyTile(rows, columns, depth, stages=1), ceil_div(problem.k, depth)
        tiles = math.prod(tile_counts(problem, whole))
        a_bytes, b_bytes = (operand.bytes for operand in operands(problem, whole))
        spare = overhang_bytes(problem, whole) + _ROOM_FOR_BARRIERS
        for parts in range(1, 2 if invariant else max(1, min(_MAX_PARTS, steps, 2 * target.sm_count // tiles)) + 1):
            tile, own_steps = replace(whole, parts=parts), ceil_div(steps, parts)
            shares_sms = tiles > cluster_slots(target, parts) and has_registers_for_two(tile)
            for residents in range(1, 2 + shares_sms):
                fitting = (hopper.shared_limit(target, residents) - tile.inbox_bytes - spare) // (a_bytes + b_bytes)
                if fitting >= min(_MIN_STAGES, own_steps):
                    useful = max(_MIN_STAGES, _USEFUL_RING_BYTES // (residents * b_bytes))
                    yield replace(tile, stages=min(fitting, useful, own_steps, _MAX_STAGES)), residents


def estimate_cycles(
    problem: GemmProblem, target: Target, tile: SkinnyTile, residents: int = 1, weights: Weights = WEIGHTS
) -> float:
    a, b = operands(problem, tile)
    steps = ceil_div(problem.k, tile.depth * tile.parts)
    turns = ceil_div(math.prod(tile_counts(problem, tile)), max(1, cluster_slots(target, tile.parts)))
    together = min(residents, turns)

    lines = (a.bytes + b.bytes) / PANEL_ROW_BYTES
    read_lines = tile.consumers * (MMA_ROWS + tile.rows) * tile.depth / PANEL_COLUMNS
    products = max(
        hopper.mma_cycles(tile.consumers * MMA_ROWS, tile.rows, tile.depth), weights.shared_line * read_lines
    )
    step = slowest(
        weights.l2_line * lines + weights.dram_line * b.bytes / PANEL_ROW_BYTES / ceil_div(problem.m, tile.rows),
        products + weights.step / (tile.consumers * together),
        weights.shared_line * (lines + read_lines),
        (weights.load_latency + products) / (tile.stages * together) * (steps > tile.stages),
    )
    tail = tile.pieces * (weights.piece + weights.activation_of_a_piece * (problem.activation is not None))
    if tile.parts > 1:
        sent_lines = tile.rows * tile.columns * 4 / PANEL_ROW_BYTES * (tile.parts - 1) / tile.parts
        tail += weights.exchange + weights.sent_line * sent_lines * together

    restarts = (ceil_div(turns, residents) - 1) * (weights.restart + tail) / residents
    run_bytes = (tile.depth if b.k_major else tile.columns) * problem.b.itemsize
    dram = weights.dram_share * dram_cycles(problem) * (1 + weights.bytes_per_run / run_bytes)
    dram *= 1 + weights.rereading * (problem.m > tile.rows) + weights.large_clusters * (tile.parts > 2)
    dram *= 1 + weights.overfilling * max(0, together * tile.stages * (a.bytes + b.bytes) / _USEFUL_RING_BYTES - 1)
    return weights.start + slowest(turns * steps * step, dram) + restarts + products + tail


@functools.lru_cache(maxsize=1024)
def best_tile(problem: GemmProblem, target: Target, *, invariant: bool = False) -> tuple[SkinnyTile, float]:
    """With its estimate."""
    problem = fold_batch(problem)
    candidates = candidate_tiles(problem, target, invariant=invariant)
    estimates = ((tile, estimate_cycles(problem, target, tile, residents)) for tile, residents in candidates)
    return min(estimates, key=lambda pair: pair[1])
