"""The planning side of what the attention kernels share: `attention_tiles.cuh` and `attention_io.cuh`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from jaxkern.plan import hopper
from jaxkern.plan.arena import Arena, Region
from jaxkern.plan.arithmetic import ceil_div, round_up
from jaxkern.plan.hopper import MMA_DEPTH, MMA_ROWS, PANEL_COLUMNS, PANEL_ROW_BYTES, WARP_ROWS
from jaxkern.plan.launch import Constant, Constants, Symbol, TensorMap
from jaxkern.plan.order import balanced_table
from jaxkern.plan.plan import Buffer
from jaxkern.plan.problem import Array, AttentionProblem, broadcast_terms
from jaxkern.plan.target import Target

COUNTER = Array((1,), "int32", 4)
_TILE_OVERHEAD_COLUMNS = 90  # Opening a tile and storing its results take as long as so many columns.
_TICKET_BYTES = 32
_MAX_LISTED_TILES = 1 << 15  # A longer table would slow lowering, and so many tiles balance themselves.


@dataclass(frozen=True)
class Order:
    """How CTAs come by their tiles: from `table`, from a counter, or else in strides of the grid."""

    ctas: int
    table: tuple[int, ...] | None
    counted: bool
    constants: Constants

    def __str__(self) -> str:
        return "tiles " + (
            "balanced in a table" if self.table else "claimed from a counter" if self.counted else "in order"
        )


@dataclass(frozen=True)
class Tiling:
    """The score matrices cut into tiles of `rows`, each of which sees blocks of `columns`.

    The rows are queries, or keys when `transposed`. Then a tile's queries may be split into `parts` for different CTAs.
    """

    problem: AttentionProblem
    batch: tuple[int, ...]
    rows: int
    columns: int
    transposed: bool = False
    parts: int = 1

    @property
    def consumers(self) -> int:
        return self.rows // MMA_ROWS

    @property
    def threads(self) -> int:
        return (self.consumers + 1) * hopper.WARPGROUP_THREADS

    @property
    def row_heads(self) -> int:
        return self.problem.kv_heads if self.transposed else self.problem.heads

    @property
    def passes(self) -> int:
        """A tile of keys sees the queries of every head in its group."""
        return self.problem.heads // self.row_heads

    @property
    def heads(self) -> int:
        return math.prod(self.batch) * self.row_heads

    @property
    def tiles(self) -> int:
        return self.heads * len(self.first_rows) * self.parts

    @property
    def first_rows(self) -> range:
        """Of each tile, the longest under a causal mask first. There, idle warpgroups go into the shortest tile."""
        if self.transposed:
            return range(0, self.problem.keys, self.rows)
        end = round_up(self.problem.queries, MMA_ROWS if self.problem.is_causal else self.rows)
        return range(end - self.rows, -self.rows, -self.rows)

    @property
    def part_columns(self) -> int:
        return round_up(ceil_div(self.problem.queries, self.parts), self.columns)

    def visible_columns(self, first_row: int, part: int = 0) -> int:
        """How many columns a tile sees, taking every sequence as full and offsets on the device as "end"."""
        problem = self.problem
        offset = max(0, problem.keys - problem.queries) if problem.q_offsets else problem.q_offset
        if self.transposed:
            end = problem.queries - part * self.part_columns
            return max(0, end - max(0, end - self.part_columns, first_row - offset if problem.is_causal else 0))
        if not problem.is_causal:
            return problem.keys
        return max(0, min(problem.keys, min(problem.queries, first_row + self.rows) + offset))

    def cost(self, first_row: int, part: int = 0) -> float:
        """A tile's time, in blocks."""
        blocks = self.passes * ceil_div(self.visible_columns(first_row, part), self.columns)
        return blocks + _TILE_OVERHEAD_COLUMNS / self.columns

    def busiest_cta_cost(self, target: Target) -> float:
        """An estimate of the kernel's time, in blocks."""
        sample = self.first_rows[:: ceil_div(len(self.first_rows), 64)]
        costs = [self.cost(row, part) for row in sample for part in range(self.parts)]
        mean = sum(costs) / len(costs)
        # The last wave is evened out only as far as there are short tiles to do it with.
        return max(
            max(costs),
            mean * self.tiles / target.sm_count + min(costs) * (-self.tiles % target.sm_count) / target.sm_count,
        )

    def order(self, target: Target) -> Order:
        problem = self.problem
        ctas = min(self.tiles, target.sm_count)
        streamed = self.passes * problem.queries if self.transposed else problem.keys
        streamed_bytes = streamed * (problem.head_size + problem.value_size) * problem.key.itemsize
        # A third of the L2: both halves hold what all SMs read, and the tiles' own rows pass through as well.
        section = min(self.heads, max(1, target.l2_bytes // 3 // streamed_bytes) * (self.row_heads // problem.kv_heads))

        costs_are_static = not any(problem.sequence_arrays)
        needs_balance = self.tiles > ctas and (problem.is_causal or not costs_are_static)
        table = None
        if needs_balance and costs_are_static and self.tiles <= _MAX_LISTED_TILES:
            costs = [self.cost(row, part) for row in self.first_rows for part in range(self.parts)]
            table = balanced_table(costs, self.heads, section, ctas)
        counted = needs_balance and table is None
        constants = Constants.of(
            listed=table is not None,
            counted=counted,
            ctas=ctas,
            tiles=self.tiles,
            heads=self.heads,
            tiles_per_head=len(self.first_rows) * self.parts,
            band=section if counted and problem.is_causal else 1,
            first_row=self.first_rows.start,
            row_step=self.first_rows.step,
            parts=self.parts,
            part_columns=self.part_columns,
        )
        return Order(ctas, table, counted, constants)

    def constants(self, order: Order, arena: Arena, live_values: int) -> dict[str, Constant]:
        problem = self.problem
        producer_registers, consumer_registers = hopper.register_split(self.consumers, live_values)
        return {
            "Element": Symbol(problem.query.dtype),
            "batch": math.prod(self.batch),
            "queries": problem.queries,
            "keys": problem.keys,
            "heads": problem.heads,
            "scale": problem.scale,
            "scale_log2": problem.scale * math.log2(math.e),
            "causal": problem.is_causal,
            "transposed": self.transposed,
            "rows": problem.keys if self.transposed else problem.queries,
            "row_heads": self.row_heads,
            "passes": self.passes,
            "tile_rows": self.rows,
            "block_columns": self.columns,
            "masks_below_zero": self._masks_below_zero(),
            "has_unseeing_rows": self._has_unseeing_rows(),
            "consumers": self.consumers,
            "threads": self.threads,
            "producer_registers": producer_registers,
            "consumer_registers": consumer_registers,
            "tickets": arena.offset("tickets"),
            "ticket_bytes": _TICKET_BYTES,
            "Order": order.constants,
            "QueryLengths": self._sequence_values(problem.query_lengths, problem.queries),
            "KeyLengths": self._sequence_values(problem.key_lengths, problem.keys),
            "QueryOffsets": self._sequence_values(problem.q_offsets, problem.q_offset),
        }

    def _sequence_values(self, array: Array | None, fixed: int) -> Constants:
        batch = broadcast_terms(array.shape, self.batch) if array else ()
        return Constants.of(present=array is not None, fixed=fixed, batch=batch)

    def _masks_below_zero(self) -> bool:
        """Keys below zero would take a share of the softmax. Queries below zero add only zeros to a gradient."""
        if self.transposed:
            return False
        if self.problem.key_lengths or (self.problem.is_causal and any(self.problem.sequence_arrays)):
            return True
        # The remainders repeat, apart from where the keys or the queries run out.
        rows = (*self.first_rows[: self.columns + 1], *self.first_rows[-self.columns - 1 :])
        ends = [self.visible_columns(row) for row in rows]
        if self.problem.is_causal and len(self.first_rows) > len(rows):
            ends += [self.rows, self.first_rows.start + self.problem.q_offset]
        return any(end % self.columns for end in ends)

    def _has_unseeing_rows(self) -> bool:
        if any(self.problem.sequence_arrays):
            return True
        if self.transposed:
            return self.visible_columns(self.first_rows[-1], self.parts - 1) == 0
        return self.problem.q_offset < 0

    def __str__(self) -> str:
        rows, columns = ("keys", "queries") if self.transposed else ("queries", "keys")
        return f"{self.rows} {rows} x {self.columns} {columns}" + (f" in {self.parts} parts" if self.parts > 1 else "")


@dataclass(frozen=True)
class Operand:
    """An array that is loaded `rows` at a time. `heads` is the count by which its tile or block names a head."""

    name: str
    array: Array
    rows: int
    heads: int
    stages: int

    @property
    def panels(self) -> int:
        return ceil_div(self.array.shape[-1], PANEL_COLUMNS)

    @property
    def ring(self) -> hopper.Ring:
        return hopper.Ring(self.name, self.stages, self.panels * self.rows * PANEL_ROW_BYTES)

    def constants(self, batch: tuple[int, ...], arena: Arena) -> Constants:
        return Constants.of(
            Ring=self.ring.constants(arena),
            rows=self.rows,
            depth=mma_size(self.array.shape[-1]),
            panels=self.panels,
            panel_bytes=self.rows * PANEL_ROW_BYTES,
            heads_served=self.heads // self.array.shape[-2],
            batch=broadcast_terms(self.array.shape[:-3], batch),
        )


def mma_size(size: int) -> int:
    """A head size as products see it, with the zeros that TMA appends."""
    return round_up(size, MMA_DEPTH)


def pack_arena(rings: Iterable[hopper.Ring], staging: hopper.Staging, tile_stages: int) -> Arena:
    tickets = Region("tickets", tile_stages * _TICKET_BYTES, 16)
    return Arena.pack([*(region for ring in rings for region in ring.regions()), *staging.regions(), tickets])


def tensor_map(buffer: Buffer, rows: int = WARP_ROWS) -> TensorMap:
    return hopper.dense_map(buffer, (rows, 1, PANEL_ROW_BYTES // buffer.array.itemsize))


def result_constants(array: Array, present: bool = True) -> Constants:
    size = array.shape[-1]
    return Constants.of(present=present, Element=Symbol(array.dtype), size=size, columns=mma_size(size))


def kernel_name(kind: str, tiling: Tiling) -> str:
    problem = tiling.problem
    shape = f"{problem.query.dtype}_t{problem.queries}_s{problem.keys}_h{problem.head_size}"
    return f"jaxkern_attention_{kind}_sm90_{shape}{'_causal' * problem.is_causal}_{tiling.rows}x{tiling.columns}"
