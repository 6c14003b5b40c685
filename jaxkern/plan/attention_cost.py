"""Chooses attention's tile on Hopper by an estimate of its time, in SM cycles."""

import math
from collections.abc import Iterator

from jaxkern.plan import hopper
from jaxkern.plan.arithmetic import ceil_div, round_up
from jaxkern.plan.attention_sm90 import TILE_OVERHEAD_BLOCKS, AttentionTile, lay_out, tile_rows, visible_keys
from jaxkern.plan.problem import AttentionProblem
from jaxkern.plan.target import Target

_MAX_LIVE_VALUES = {1: 196, 2: 196, 3: 128}


def candidate_tiles(problem: AttentionProblem) -> Iterator[AttentionTile]:
    for consumers, limit in _MAX_LIVE_VALUES.items():
        for keys in range(32, hopper.MAX_MMA_COLUMNS + 1, 16):
            tile = AttentionTile(consumers * hopper.MMA_ROWS, keys)
            if tile.live_values(problem) <= limit:
                yield tile


def estimate_cycles(problem: AttentionProblem, target: Target, tile: AttentionTile) -> float:
    rows = tile_rows(problem, tile)
    sample = rows[:: ceil_div(len(rows), 64)]
    blocks = [ceil_div(visible_keys(problem, tile, row), tile.keys) + TILE_OVERHEAD_BLOCKS for row in sample]
    tensor = hopper.mma_cycles(64, tile.keys, round_up(problem.head_size, 16) + round_up(problem.value_size, 16))
    step = max(tile.consumers * max(tensor, 5 * tile.keys) + 150, tensor / 2 + 7 * tile.keys + 300)
    tiles = math.prod(problem.batch) * problem.heads * len(rows)
    waves = tiles / target.sm_count if problem.is_causal else ceil_div(tiles, target.sm_count)
    return step * max(waves * sum(blocks) / len(blocks), max(blocks))


def best_tile(problem: AttentionProblem, target: Target) -> AttentionTile:
    def rank(tile: AttentionTile) -> tuple[int, float]:
        excess = max(0, lay_out(problem, target, tile)[-1].size - target.shared_bytes)
        return excess, estimate_cycles(problem, target, tile)

    return min(candidate_tiles(problem), key=rank)
