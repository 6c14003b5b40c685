"""Turns a product of few rows and a choice of tile into a launch of `gemm_skinny_sm90.cu`."""

import math
from dataclasses import dataclass

from jaxkern.plan import hopper
from jaxkern.plan.arena import Arena, Region
from jaxkern.plan.arithmetic import ceil_div, round_up
from jaxkern.plan.conversion import convert
from jaxkern.plan.gemm_operands import Operand, declare_buffers, finish_plan, fold_batch
from jaxkern.plan.hopper import BARRIER_BYTES, MMA_ROWS, PANEL_ROW_BYTES, WARP_ROWS, WARPGROUP_THREADS
from jaxkern.plan.launch import Constants, Kernel, Launch, Symbol
from jaxkern.plan.layout import LANES, blocked, mma_accumulator
from jaxkern.plan.plan import Declined, Plan, PlanBuilder, overflow
from jaxkern.plan.problem import MAX_AXIS, GemmProblem, broadcast_terms
from jaxkern.plan.target import Target

MAX_ROWS = 128
MAX_COLUMNS = 3 * MMA_ROWS  # With a fourth warpgroup, a thread would have too few registers for 128 rows.
PIECE_ROWS = 8
PIECE_BYTES = PIECE_ROWS * WARP_ROWS * 4

_REGISTERS_OF_A_LANE = 512  # In each quarter of an SM, for all its warps.
_REGISTERS_BESIDE_THE_PRODUCT = 48


@dataclass(frozen=True)
class SkinnyTile:
    """A CTA's tile of the result, and the ring through which it takes `depth` of k at a step.

    Rows come in steps of 8, and so do columns if B is k-major. Otherwise they come in steps of 64, as `depth` does. The
    `parts` CTAs of a cluster each take a share of the steps.
    """

    rows: int
    columns: int
    depth: int
    stages: int
    parts: int = 1

    @property
    def consumers(self) -> int:
        return ceil_div(self.columns, MMA_ROWS)

    @property
    def threads(self) -> int:
        return self.consumers * WARPGROUP_THREADS + LANES

    @property
    def storing_warps(self) -> int:
        return ceil_div(self.columns, WARP_ROWS)

    @property
    def pieces(self) -> int:
        """The most that one warp finishes."""
        return ceil_div(self.rows // PIECE_ROWS, self.parts)

    @property
    def inbox_bytes(self) -> int:
        return self.storing_warps * self.pieces * self.parts * PIECE_BYTES if self.parts > 1 else 0

    def __str__(self) -> str:
        parts = f", k over a cluster of {self.parts}" if self.parts > 1 else ""
        return f"{self.rows} x {self.columns} swapped{parts}, {self.stages} stages of {self.depth}"


def tile_counts(problem: GemmProblem, tile: SkinnyTile) -> tuple[int, int, int]:
    """Matrices, and the rows and columns of tiles in each."""
    return math.prod(problem.batch), ceil_div(problem.m, tile.rows), ceil_div(problem.n, tile.columns)


def operands(problem: GemmProblem, tile: SkinnyTile) -> tuple[Operand, Operand]:
    has_one_reader = tile.rows >= problem.m and problem.b.shape[:-2] == problem.batch
    return (
        Operand(not problem.transpose_a, tile.rows, depth=tile.depth),
        Operand(problem.transpose_b, tile.columns, depth=tile.depth, read_once=has_one_reader),
    )


def has_registers_for_two(tile: SkinnyTile) -> bool:
    warps_in_a_quarter = ceil_div(2 * tile.threads // LANES, 4)
    return warps_in_a_quarter * round_up(tile.rows // 2 + _REGISTERS_BESIDE_THE_PRODUCT, 8) <= _REGISTERS_OF_A_LANE


def overhang_bytes(problem: GemmProblem, tile: SkinnyTile) -> int:
    """How far the last warpgroup's 64 rows of B reach past the end of a stage."""
    a, b = operands(problem, tile)
    return max(0, (-tile.columns % MMA_ROWS) * PANEL_ROW_BYTES - a.bytes) if b.k_major else 0


def _lay_out(problem: GemmProblem, tile: SkinnyTile) -> tuple[hopper.Ring, Arena]:
    ring = hopper.Ring("operands", tile.stages, sum(operand.bytes for operand in operands(problem, tile)))
    regions = list(ring.regions())
    if tile.parts > 1:
        regions += [
            Region("parts", tile.inbox_bytes, PANEL_ROW_BYTES),
            Region("parts full", tile.storing_warps * BARRIER_BYTES, BARRIER_BYTES),
        ]
    if overhang := overhang_bytes(problem, tile):  # Less aligned than the ring, so it comes later.
        regions.append(Region("overhang", overhang, PANEL_ROW_BYTES))
    return ring, Arena.pack(regions)


def plan_skinny(original: GemmProblem, target: Target, tile: SkinnyTile) -> Plan | Declined:
    problem = fold_batch(original)
    ring, arena = _lay_out(problem, tile)
    steps, (matrices, row_tiles, column_tiles) = ceil_div(problem.k, tile.depth), tile_counts(problem, tile)
    if declined := overflow(arena, target.shared_bytes):
        return declined
    if steps < tile.parts:
        return Declined(f"cannot share {steps} steps among {tile.parts} CTAs")
    if (ctas := matrices * row_tiles * column_tiles * tile.parts) > MAX_AXIS:
        return Declined(f"counts CTAs in 32 bits, and there would be {ctas}")

    builder = PlanBuilder()
    buffers, epilogue = declare_buffers(builder, original, problem)
    a, b = buffers["a"], buffers["b"]
    a_layout, b_layout = operands(problem, tile)
    data, barriers = (arena.offset(name) if tile.parts > 1 else 0 for name in ("parts", "parts full"))
    # A piece is multiplied as 16 columns by 8 rows. Each thread stores four neighbours in one row.
    as_stored = blocked((WARP_ROWS, PIECE_ROWS), per_thread=(4, 1), lanes=(4, 8), warps=(1, 1), order=(0, 1))
    constants = Constants.of(
        Element=Symbol(problem.a.dtype),
        tile_rows=tile.rows,
        tile_columns=tile.columns,
        row_tiles=row_tiles,
        column_tiles=column_tiles,
        ragged_columns=(column_tiles - 1) * tile.columns + tile.consumers * MMA_ROWS > problem.n,
        step_depth=tile.depth,
        steps=steps,
        parts=tile.parts,
        consumers=tile.consumers,
        threads=tile.threads,
        residents=2 if arena.size <= hopper.shared_limit(target, 2) and has_registers_for_two(tile) else 1,
        **epilogue.constants(),
        Operands=ring.constants(arena),
        A=a_layout.constants(b_layout.bytes, broadcast_terms(problem.a.shape[:-2], problem.batch)),
        B=b_layout.constants(0, broadcast_terms(problem.b.shape[:-2], problem.batch)),
        Sum=Constants.of(warps=tile.storing_warps, data=data, barriers=barriers),
        Transpose=convert(mma_accumulator(WARP_ROWS, PIECE_ROWS), as_stored, 32),
    )
    pointers = map(hopper.pointer, (epilogue.out, epilogue.preactivation, epilogue.bias, epilogue.residual))
    parameters = (a_layout.tensor_map(a), b_layout.tensor_map(b), *pointers)
    shape = f"{problem.a.dtype}_{problem.m}x{problem.n}x{problem.k}_{problem.layout}"
    name = "_".join(["jaxkern_gemm_sm90", shape, f"skinny_{tile.rows}x{tile.columns}", *problem.epilogue])
    kernel = Kernel(name, "gemm_skinny_sm90.cu", hopper.ARCH, constants, mma_widths=(tile.rows,))
    builder.launch(Launch(kernel, (ctas, 1, 1), tile.threads, arena.size, parameters, tile.parts), arena)
    return finish_plan(builder, str(tile), buffers, is_folded=problem.m != original.m)
