"""Turns a product and a choice of tile into a launch of `gemm_sm90.cu`."""

import math
from dataclasses import dataclass

from jaxkern.plan import hopper
from jaxkern.plan.arena import Arena
from jaxkern.plan.arithmetic import ceil_div
from jaxkern.plan.gemm_operands import Operand, declare_buffers, finish_plan, fold_batch
from jaxkern.plan.hopper import MMA_ROWS, PANEL_COLUMNS, PANEL_ROW_BYTES, WARP_ROWS, row_padding
from jaxkern.plan.launch import Constant, Constants, Kernel, Launch, Symbol, TensorMap
from jaxkern.plan.order import even_grid, raster_band
from jaxkern.plan.plan import Buffer, Declined, Plan, PlanBuilder, overflow
from jaxkern.plan.problem import GemmProblem, broadcast_terms
from jaxkern.plan.sum_parts import Epilogue, parts_array, sum_parts
from jaxkern.plan.target import Target

CONSUMERS = 2
_THREADS = (CONSUMERS + 1) * hopper.WARPGROUP_THREADS
STEP_DEPTH = PANEL_COLUMNS
MIN_STAGES, MAX_STAGES = 3, 8
_MAX_ACCUMULATORS_TO_DEFER = 128  # The rounded tile takes half as many registers again.


@dataclass(frozen=True)
class GemmTile:
    """A CTA's tile. `cluster` counts CTAs down the rows, which share B, and along the columns, which share A.

    With `parts`, that many CTAs each take a share of k, and a second launch adds up their float32 results.
    """

    rows: int
    columns: int
    pingpong: bool = False
    cluster: tuple[int, int] = (1, 1)
    parts: int = 1

    @property
    def row_blocks(self) -> int:
        """The 64-row blocks that one warpgroup holds."""
        return self.rows // MMA_ROWS // (1 if self.pingpong else CONSUMERS)

    @property
    def accumulators(self) -> int:
        return self.row_blocks * self.columns // 2

    @property
    def panels(self) -> int:
        """The pieces in which a warp stores its part of a 16-bit result."""
        return self.row_blocks * ceil_div(self.columns, PANEL_COLUMNS)

    @property
    def ctas(self) -> int:
        return math.prod(self.cluster)

    def __str__(self) -> str:
        cluster = ", cluster {} x {}".format(*self.cluster) if self.ctas > 1 else ""
        parts = f", k in {self.parts} parts" if self.parts > 1 else ""
        return f"{self.rows} x {self.columns} {'ping-pong' if self.pingpong else 'cooperative'}{cluster}{parts}"


@dataclass(frozen=True)
class GemmSchedule:
    """`band` is in rows of tiles."""

    band: int
    ctas: int


def raster(problem: GemmProblem, tile: GemmTile) -> tuple[int, int]:
    """Rows and columns of clusters in one matrix of the result."""
    return ceil_div(problem.m, tile.rows * tile.cluster[0]), ceil_div(problem.n, tile.columns * tile.cluster[1])


def cluster_tiles(problem: GemmProblem, tile: GemmTile) -> int:
    return tile.parts * math.prod(problem.batch) * math.prod(raster(problem, tile))


def steps(problem: GemmProblem, tile: GemmTile) -> int:
    return ceil_div(problem.k, STEP_DEPTH * tile.parts)


def operands(problem: GemmProblem, tile: GemmTile) -> tuple[Operand, Operand]:
    return (
        Operand(not problem.transpose_a, tile.rows, sharers=tile.cluster[1]),
        Operand(problem.transpose_b, tile.columns, sharers=tile.cluster[0]),
    )


def _has_tma_residual(problem: GemmProblem) -> bool:
    if (residual := problem.residual) is None:
        return False
    return residual.shape[-2:] == (problem.m, problem.n) and residual.itemsize == 2 and row_padding(residual) == 0


def defers_store(problem: GemmProblem, tile: GemmTile) -> bool:
    """Whether a finished tile waits in registers, to be stored a panel a step under the next tile's products.

    A residual then comes by TMA under as many steps again, into the same registers: none are left for direct loads.
    """
    return (
        not tile.pingpong
        and tile.parts == 1
        and problem.out.itemsize == 2
        and not problem.return_preactivation
        and tile.accumulators <= _MAX_ACCUMULATORS_TO_DEFER
        and (problem.residual is None or _has_tma_residual(problem))
        and steps(problem, tile) >= tile.panels * (2 if problem.residual else 1)
    )


def stages_residual(problem: GemmProblem, tile: GemmTile) -> bool:
    return problem.residual is not None and defers_store(problem, tile)


def default_schedule(problem: GemmProblem, target: Target, tile: GemmTile) -> GemmSchedule:
    a_bytes, b_bytes = (extent * problem.k // tile.parts * problem.a.itemsize for extent in (problem.m, problem.n))
    band = raster_band(ceil_div(problem.m, tile.rows), a_bytes, b_bytes, target.l2_partition_bytes)
    tiles, slots = cluster_tiles(problem, tile), target.sm_count // tile.ctas
    # Ping-pong and narrow tiles are chosen where memory or latency binds, and there every SM's loads count.
    is_wide = not tile.pingpong and min(tile.rows, tile.columns) >= 128
    return GemmSchedule(band, tile.ctas * (even_grid(tiles, slots) if is_wide else min(tiles, slots)))


def lay_out(problem: GemmProblem, target: Target, tile: GemmTile) -> tuple[hopper.Ring, hopper.Staging, Arena]:
    """The deepest ring that fits, or else the shallowest that works. Staging slots get what is left."""
    stage_bytes = sum(operand.bytes for operand in operands(problem, tile))
    for stages in range(max(MIN_STAGES, min(MAX_STAGES, target.shared_bytes // stage_bytes)), MIN_STAGES - 1, -1):
        for slots in (4, 2, 1):
            ring, staging = hopper.Ring("operands", stages, stage_bytes), hopper.Staging(CONSUMERS, slots)
            arena = Arena.pack([*ring.regions(), *staging.regions()])
            if arena.size <= target.shared_bytes:
                return ring, staging, arena
    return ring, staging, arena


def _panel_map(buffer: Buffer | None) -> TensorMap | None:
    if buffer is None or row_padding(buffer.array):
        return None
    return hopper.dense_map(buffer, (WARP_ROWS, PANEL_ROW_BYTES // buffer.array.itemsize))


def _name(problem: GemmProblem, tile: GemmTile) -> str:
    shape = f"{problem.a.dtype}_{problem.m}x{problem.n}x{problem.k}_{problem.layout}"
    form = f"{'pingpong' if tile.pingpong else 'cooperative'}_{tile.rows}x{tile.columns}"
    return "_".join(["jaxkern_gemm_sm90", shape, form, *problem.epilogue])


def plan_gemm(
    original: GemmProblem, target: Target, tile: GemmTile, schedule: GemmSchedule | None = None
) -> Plan | Declined:
    problem = fold_batch(original)
    ring, staging, arena = lay_out(problem, target, tile)
    if declined := overflow(arena, target.shared_bytes):
        return declined
    schedule = schedule or default_schedule(problem, target, tile)

    builder = PlanBuilder()
    buffers, final = declare_buffers(builder, original, problem)
    a, b = buffers["a"], buffers["b"]
    epilogue = final
    if tile.parts > 1:
        epilogue = Epilogue(builder.scratch(parts_array(tile.parts, problem.out)))

    a_layout, b_layout = operands(problem, tile)
    constants = Constants.of(
        **_tile_constants(problem, tile, schedule),
        **epilogue.constants(),
        aligned_output=row_padding(epilogue.out.array) == 0,
        Operands=ring.constants(arena),
        Staging=staging.constants(arena),
        A=a_layout.constants(0, broadcast_terms(problem.a.shape[:-2], problem.batch)),
        B=b_layout.constants(a_layout.bytes, broadcast_terms(problem.b.shape[:-2], problem.batch)),
    )
    a_map = a_layout.tensor_map(a)  # It also fills the places of maps that the kernel does not use.
    parameters = (
        a_map,
        b_layout.tensor_map(b),
        _panel_map(epilogue.out) or a_map,
        hopper.pointer(epilogue.out),
        _panel_map(epilogue.preactivation) or a_map,
        hopper.pointer(epilogue.preactivation),
        _panel_map(final.residual if stages_residual(problem, tile) else None) or a_map,
        hopper.pointer(epilogue.bias),
        hopper.pointer(epilogue.residual),
    )
    kernel = Kernel(_name(problem, tile), "gemm_sm90.cu", hopper.ARCH, constants, mma_widths=(tile.columns,))
    builder.launch(Launch(kernel, (schedule.ctas, 1, 1), _THREADS, arena.size, parameters, tile.ctas), arena)
    if tile.parts > 1:
        builder.launch(sum_parts(epilogue.out, final))

    summary = f"{tile}, {ring.stages} stages, bands of {schedule.band} tile rows"
    return finish_plan(builder, summary, buffers, is_folded=problem.m != original.m)


def _tile_constants(problem: GemmProblem, tile: GemmTile, schedule: GemmSchedule) -> dict[str, Constant]:
    rows, columns = raster(problem, tile)
    deferred_store, staged_residual = defers_store(problem, tile), stages_residual(problem, tile)
    live_values = tile.accumulators * 3 // 2 if deferred_store else tile.accumulators
    producer_registers, consumer_registers = hopper.register_split(CONSUMERS, live_values)
    return {
        "Element": Symbol(problem.a.dtype),
        "batch": math.prod(problem.batch),
        "parts": tile.parts,
        "steps": steps(problem, tile),
        "tile_rows": tile.rows,
        "tile_columns": tile.columns,
        "row_blocks": tile.row_blocks,
        "cluster_rows": tile.cluster[0],
        "cluster_columns": tile.cluster[1],
        "pingpong": tile.pingpong,
        "deferred_store": deferred_store,
        "staged_residual": staged_residual,
        "overlapped_steps": tile.panels * (deferred_store + staged_residual),
        "ragged_columns": problem.n % (tile.columns * tile.cluster[1]) > 0,
        "ctas": schedule.ctas,
        "threads": _THREADS,
        "producer_registers": producer_registers,
        "consumer_registers": consumer_registers,
        "Raster": Constants.of(rows=rows, columns=columns, band=min(rows, ceil_div(schedule.band, tile.cluster[0]))),
    }
