"""Chooses a product's tile on Hopper by an estimate of its time, in SM cycles.

The terms are physical. Their weights are a least-squares fit to timings of many tiles on many shapes on an H100.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from jaxkern.plan import hopper
from jaxkern.plan.arithmetic import ceil_div
from jaxkern.plan.gemm_sm90 import (
    STEP_DEPTH,
    GemmTile,
    cluster_tiles,
    defers_store,
    fold_batch,
    operands,
    row_padding,
    stages_residual,
    steps,
)
from jaxkern.plan.hopper import MMA_ROWS, PANEL_COLUMNS, PANEL_ROW_BYTES
from jaxkern.plan.problem import GemmProblem
from jaxkern.plan.target import Target

FORMS = ("cooperative", "pingpong", "split_k")

_HEIGHTS = ((False, 128), (False, 256), (True, 64), (True, 128))  # With whether the form is ping-pong.
_CLUSTERS = ((1, 1), (2, 1), (1, 2))
_PARTS = (2, 3, 4, 5, 6, 7, 8, 11, 16, 22, 32)
_MIN_STEPS_IN_A_PART = 8
_MAX_SPLIT_WAVES = 4  # Bounds the float32 parts to a few tiles for each SM, whatever the problem's size.

W = dict(sh=1.11, l2=2.2, mis=1.1, P=5.46, e0=4.75, est=10.86, eun=20, eact=33.3, eres=25, t0=10000, tcl=2000, g=.25, l2b=1.29, red=4000, redb=1/2000)


def _max_accumulators(problem: GemmProblem) -> int:
    """Of a thread's 240 registers, what the epilogue leaves for the product."""
    if problem.residual:
        return 160
    return 192 if problem.bias or problem.activation or problem.return_preactivation else 208


def candidate_tiles(problem: GemmProblem, target: Target) -> Iterator[GemmTile]:
    widths = range(PANEL_COLUMNS, hopper.MAX_MMA_COLUMNS + 1, 16)
    for (pingpong, rows), columns, cluster in itertools.product(_HEIGHTS, widths, _CLUSTERS):
        tile = GemmTile(rows, columns, pingpong, cluster)
        if tile.accumulators > _max_accumulators(problem):
            continue
        yield tile
        ctas = cluster_tiles(problem, tile) * tile.ctas
        if columns % PANEL_COLUMNS == 0 and ctas < target.sm_count:
            most = min(steps(problem, tile) // _MIN_STEPS_IN_A_PART, _MAX_SPLIT_WAVES * target.sm_count // ctas)
            yield from (replace(tile, parts=parts) for parts in _PARTS if parts <= most)


def estimate_cycles(problem: GemmProblem, target: Target, tile: GemmTile, w: dict = W) -> float:
    problem = fold_batch(problem)
    a, b = operands(problem, tile)
    tensor = hopper.mma_cycles(tile.rows, tile.columns, STEP_DEPTH)
    shared = tile.rows / MMA_ROWS * (MMA_ROWS + tile.columns) + (a.bytes + b.bytes) / PANEL_ROW_BYTES
    straddles = not b.k_major and tile.columns % PANEL_COLUMNS > 0
    lines = (a.bytes / a.sharers + (w["l2b"] + w["mis"] * straddles) * b.bytes / b.sharers) / PANEL_ROW_BYTES
    p = w["P"]
    main = steps(problem, tile) * (tensor**p + (w["sh"] * shared) ** p + (w["l2"] * lines) ** p) ** (1 / p)

    whole = tile.parts == 1
    elements = tile.rows * tile.columns / 256
    direct = whole and problem.residual is not None and not stages_residual(problem, tile)
    arithmetic = elements * (w["e0"] + w["eact"] * (whole and problem.activation is not None) + w["eres"] * direct)
    unaligned = row_padding(problem.out) > 0
    copies = (problem.out.itemsize / 2 * (1 + problem.return_preactivation)) if whole else 2
    store = tile.panels / tile.row_blocks * 64 / tile.columns * elements * copies * (w["est"] + w["eun"] * unaligned)
    if tile.pingpong:
        each = max(main, main / 2 + arithmetic + store)
    else:
        each = main + arithmetic + (0 if defers_store(problem, tile) and not unaligned else store)
    tiles, slots = cluster_tiles(problem, tile), target.sm_count // tile.ctas
    waves = ceil_div(tiles, slots) * (1 - w["g"]) + w["g"] * tiles / slots
    total = (waves - 1) * each + main + (arithmetic + store) * (1 + tile.pingpong) + w["t0"] + w["tcl"] * (tile.ctas > 1)
    return total + (0 if whole else w["red"] + w["redb"] * 4 * tile.parts * problem.out.size)


@functools.lru_cache(maxsize=1024)
def best_tiles(problem: GemmProblem, target: Target) -> Mapping[str, GemmTile]:
    """The best tile of each of `FORMS` that has any, fastest first."""
    problem = fold_batch(problem)
    best: dict[str, GemmTile] = {}
    for tile in sorted(candidate_tiles(problem, target), key=lambda tile: estimate_cycles(problem, target, tile)):
        best.setdefault("split_k" if tile.parts > 1 else "pingpong" if tile.pingpong else "cooperative", tile)
    return best
