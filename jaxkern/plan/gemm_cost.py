"""Chooses a product's tile on Hopper by an estimate of its time, in SM cycles."""

import math
from collections.abc import Iterator

from jaxkern.plan import hopper
from jaxkern.plan.arithmetic import ceil_div
from jaxkern.plan.gemm_sm90 import (
    MAX_ACCUMULATORS,
    STEP_DEPTH,
    GemmTile,
    cluster_tiles,
    defers_store,
    fold_batch,
    operands,
)
from jaxkern.plan.problem import GemmProblem
from jaxkern.plan.target import Target


def candidate_tiles(problem: GemmProblem, pingpong: bool) -> Iterator[GemmTile]:
    for rows in (64, 128) if pingpong else (128, 256):
        for columns in range(hopper.PANEL_COLUMNS, hopper.MAX_MMA_COLUMNS + 1, 16):
            for cluster in ((1, 1), (2, 1), (1, 2)):
                tile = GemmTile(rows, columns, pingpong, cluster)
                if tile.accumulators <= MAX_ACCUMULATORS:
                    yield tile


def estimate_cycles(problem: GemmProblem, target: Target, tile: GemmTile) -> float:
    problem = fold_batch(problem)
    waves = ceil_div(cluster_tiles(problem, tile), target.sm_count // tile.ctas)
    a, b = operands(problem, tile)
    tensor = hopper.mma_cycles(tile.rows, tile.columns, STEP_DEPTH)
    shared = tile.rows / 64 * (64 + tile.columns) + (a.bytes + b.bytes) / 128
    l2 = (a.bytes / a.sharers + b.bytes / b.sharers) / 45
    step = max(tensor, 0.85 * shared, l2) + 0.05 * l2
    epilogue = tile.accumulators * (2 if defers_store(problem, tile) else 8)
    steps = ceil_div(problem.k, STEP_DEPTH)
    return waves * (steps * step + (0 if tile.pingpong else epilogue)) + 8 * tile.accumulators + 500 * (tile.ctas > 1)


def best_tile(problem: GemmProblem, target: Target, pingpong: bool) -> GemmTile:
    return min(candidate_tiles(problem, pingpong), key=lambda tile: estimate_cycles(problem, target, tile))
