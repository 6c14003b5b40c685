"""Turns an attention problem and a choice of tile into a launch of `attention_forward_sm90.cu`."""

import math
from dataclasses import dataclass

from jaxkern.plan import hopper
from jaxkern.plan.arena import Arena, Region
from jaxkern.plan.arithmetic import ceil_div, round_up
from jaxkern.plan.hopper import MMA_DEPTH, MMA_ROWS, PANEL_COLUMNS, PANEL_ROW_BYTES, WARP_ROWS
from jaxkern.plan.launch import Clear, Constants, Kernel, Launch, Step, Symbol, TensorMap
from jaxkern.plan.order import balanced_table
from jaxkern.plan.plan import Declined, Plan, overflow
from jaxkern.plan.problem import Array, AttentionProblem, broadcast_terms
from jaxkern.plan.target import Target

_TICKET_BYTES = 32
_MAX_LISTED_TILES = 1 << 15  # A longer table would slow lowering, and so many tiles balance themselves.
_COUNTER = Array((1,), "int32", 4)
TILE_OVERHEAD_BLOCKS = 0.7  # What opening a tile and storing its results cost, in key blocks.


@dataclass(frozen=True)
class AttentionTile:
    queries: int
    keys: int

    @property
    def consumers(self) -> int:
        return self.queries // MMA_ROWS

    def live_values(self, problem: AttentionProblem) -> int:
        """A thread's registers for the output, the scores and the rounded weights."""
        return round_up(problem.value_size, MMA_DEPTH) // 2 + self.keys // 2 + self.keys // 4

    def __str__(self) -> str:
        return f"{self.queries} queries x {self.keys} keys"


@dataclass(frozen=True)
class _Operand:
    """Q, K or V, as it is loaded."""

    name: str
    array: Array
    rows: int
    stages: int

    @property
    def panels(self) -> int:
        return ceil_div(self.array.shape[-1], PANEL_COLUMNS)

    @property
    def ring(self) -> hopper.Ring:
        return hopper.Ring(self.name, self.stages, self.panels * self.rows * PANEL_ROW_BYTES)

    def constants(self, problem: AttentionProblem, arena: Arena) -> Constants:
        return Constants.of(
            Ring=self.ring.constants(arena),
            panels=self.panels,
            panel_bytes=self.rows * PANEL_ROW_BYTES,
            heads_served=problem.heads // self.array.shape[-2],
            batch=broadcast_terms(self.array.shape[:-3], problem.batch),
        )


def _tensor_map(buffer: int, array: Array, rows: int) -> TensorMap:
    extents = (math.prod(array.shape[:-3]), *array.shape[-3:])
    return hopper.dense_map(buffer, array.itemsize, extents, (1, rows, 1, PANEL_COLUMNS))


def tile_rows(problem: AttentionProblem, tile: AttentionTile) -> range:
    """Each tile's first query, last tile first. Under a causal mask, idle warpgroups go in the cheapest tile."""
    tiles = ceil_div(problem.queries, tile.queries)
    end = round_up(problem.queries, MMA_ROWS) if problem.is_causal else tiles * tile.queries
    return range(end - tile.queries, -tile.queries, -tile.queries)


def visible_keys(problem: AttentionProblem, tile: AttentionTile, first_row: int) -> int:
    """How many keys a tile sees at most, as far as static values tell."""
    if not problem.is_causal:
        return problem.keys
    offset = max(0, problem.keys - problem.queries) if problem.q_offsets else problem.q_offset
    return max(0, min(problem.keys, min(problem.queries, first_row + tile.queries) + offset))


def lay_out(
    problem: AttentionProblem, target: Target, tile: AttentionTile
) -> tuple[tuple[_Operand, ...], hopper.Staging, Arena]:
    """The roomiest layout that fits, or else the tightest that works."""
    panels = ceil_div(problem.value_size, PANEL_COLUMNS)
    for stages, query_stages, slots in ((3, 2, panels), (2, 2, panels), (2, 1, panels), (2, 1, 2), (2, 1, 1)):
        operands = (
            _Operand("queries", problem.query, tile.queries, query_stages),
            _Operand("keys", problem.key, tile.keys, stages),
            _Operand("values", problem.value, tile.keys, stages),
        )
        staging = hopper.Staging(tile.consumers, slots)
        rings = [region for operand in operands for region in operand.ring.regions()]
        arena = Arena.pack([*rings, *staging.regions(), Region("tickets", query_stages * _TICKET_BYTES, 16)])
        if arena.size <= target.shared_bytes:
            break
    return operands, staging, arena


@dataclass(frozen=True)
class _Order:
    """How CTAs come by their tiles. See `TileQueue`."""

    description: str
    constants: Constants
    ctas: int
    table: tuple[int, ...] | None
    counted: bool


def _order(problem: AttentionProblem, target: Target, tile: AttentionTile) -> _Order:
    rows = tile_rows(problem, tile)
    heads = math.prod(problem.batch) * problem.heads
    tiles = heads * len(rows)
    ctas = min(tiles, target.sm_count)
    kv_bytes = problem.keys * (problem.head_size + problem.value_size) * problem.key.itemsize
    # A third of the L2: both halves hold what all SMs read, and queries and results pass through as well.
    section = min(heads, max(1, target.l2_bytes // 3 // kv_bytes) * (problem.heads // problem.kv_heads))

    costs_are_static = not any(problem.sequence_arrays)
    table, counted = None, False
    if tiles == ctas or (costs_are_static and not problem.is_causal):
        description = "tiles in order"
    elif costs_are_static and tiles <= _MAX_LISTED_TILES:
        costs = [ceil_div(visible_keys(problem, tile, row), tile.keys) + TILE_OVERHEAD_BLOCKS for row in rows]
        description, table = "tiles balanced in a table", balanced_table(costs, heads, section, ctas)
    else:
        description, counted = "tiles claimed from a counter", True
    constants = Constants.of(
        listed=table is not None,
        counted=counted,
        ctas=ctas,
        tiles=tiles,
        heads=heads,
        tiles_per_head=len(rows),
        band=section if counted and problem.is_causal else 1,
        last_tile_row=rows[0],
    )
    return _Order(description, constants, ctas, table, counted)


def _sequence_values(problem: AttentionProblem, array: Array | None, fixed: int) -> Constants:
    batch = broadcast_terms(array.shape, problem.batch) if array else ()
    return Constants.of(present=array is not None, fixed=fixed, batch=batch)


def _has_ragged_keys(problem: AttentionProblem, tile: AttentionTile) -> bool:
    if problem.key_lengths or (problem.is_causal and any(problem.sequence_arrays)):
        return True
    return any(visible_keys(problem, tile, row) % tile.keys for row in tile_rows(problem, tile))


def _name(problem: AttentionProblem, tile: AttentionTile) -> str:
    shape = f"{problem.query.dtype}_t{problem.queries}_s{problem.keys}_h{problem.head_size}"
    return f"jaxkern_attention_forward_sm90_{shape}{'_causal' * problem.is_causal}_{tile.queries}x{tile.keys}"


def plan_attention(problem: AttentionProblem, target: Target, tile: AttentionTile) -> Plan | Declined:
    operands, staging, arena = lay_out(problem, target, tile)
    if declined := overflow(arena, target.shared_bytes):
        return declined
    order = _order(problem, target, tile)
    output_columns = round_up(problem.value_size, MMA_DEPTH)
    producer_registers, consumer_registers = hopper.register_split(tile.consumers, tile.live_values(problem))
    threads = (tile.consumers + 1) * hopper.WARPGROUP_THREADS

    constants = Constants.of(
        Element=Symbol(problem.query.dtype),
        queries=problem.queries,
        keys=problem.keys,
        heads=problem.heads,
        value_size=problem.value_size,
        score_depth=round_up(problem.head_size, MMA_DEPTH),
        output_columns=output_columns,
        scale_log2=problem.scale * math.log2(math.e),
        causal=problem.is_causal,
        # Worth 5% where P V is long. At smaller heads, freeing V early and mixing the rounding into the softmax wins.
        softmax_under_values=problem.value_size > 128,
        ragged_keys=_has_ragged_keys(problem, tile),
        has_unseeing_rows=any(problem.sequence_arrays) or problem.q_offset < 0,
        returns_residual=problem.return_residual,
        tile_queries=tile.queries,
        block_keys=tile.keys,
        consumers=tile.consumers,
        threads=threads,
        producer_registers=producer_registers,
        consumer_registers=consumer_registers,
        tickets=arena.offset("tickets"),
        ticket_bytes=_TICKET_BYTES,
        Staging=staging.constants(arena),
        Order=order.constants,
        QueryLengths=_sequence_values(problem, problem.query_lengths, problem.queries),
        KeyLengths=_sequence_values(problem, problem.key_lengths, problem.keys),
        QueryOffsets=_sequence_values(problem, problem.q_offsets, problem.q_offset),
        **{operand.name.title(): operand.constants(problem, arena) for operand in operands},
    )

    residual_array = problem.residual if problem.return_residual else None
    counter_array = _COUNTER if order.counted else None
    *sequences, table, out, residual, counter = hopper.number_buffers(
        *problem.sequence_arrays, order.table, problem.out, residual_array, counter_array, first=len(operands)
    )
    assert out is not None
    launch = Launch(
        Kernel(_name(problem, tile), "attention_forward_sm90.cu", hopper.ARCH, constants, (tile.keys, output_columns)),
        grid=(order.ctas, 1, 1),
        threads=threads,
        shared_bytes=arena.size,
        parameters=(
            *(_tensor_map(buffer, operand.array, operand.rows) for buffer, operand in enumerate(operands)),
            _tensor_map(out, problem.out, WARP_ROWS),
            *map(hopper.optional_pointer, (out, residual, *sequences, table or counter)),
        ),
    )
    steps: tuple[Step, ...] = (launch,) if counter is None else (Clear(counter, _COUNTER.bytes), launch)
    return Plan(
        f"{tile}, {order.description}",
        steps,
        (arena,),
        results=(problem.out, residual_array) if residual_array else (problem.out,),
        scratch=(counter_array,) if counter_array else (),
        tables=(order.table,) if order.table else (),
    )
