"""Turns a product and a choice of tile into launches of `triton_gemm.py`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxkern.plan.arithmetic import ceil_div
from jaxkern.plan.gemm_operands import fold_batch
from jaxkern.plan.hopper import row_padding
from jaxkern.plan.launch import Constants, Launch, Symbol
from jaxkern.plan.order import even_grid, raster_band
from jaxkern.plan.plan import Buffer, Plan, PlanBuilder
from jaxkern.plan.problem import GemmProblem, broadcast_terms
from jaxkern.plan.sum_parts import Epilogue, parts_array
from jaxkern.plan.target import Target
from jaxkern.plan.triton_launch import Argument, Tiles, tiles_of, triton_launch

WARPGROUP_ROWS = 64
_BARRIER_BYTES = 1024
_STORE_BYTES, _NARROWEST_STORE = 32 * 1024, 32
_SUM_ELEMENTS, _SUM_COLUMNS, _SUM_WARPS = 512, 128, 4
_COPY_SIZE, _COPY_WARPS = 64, 4


@dataclass(frozen=True)
class TritonTile:
    """A CTA's tile, and the `depth` of k that it takes in a step.

    With `parts`, that many CTAs each take a share of k, and a second launch adds up their float32 results. A
    `persistent` grid has at most one CTA for each SM.
    """

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    parts: int = 1
    persistent: bool = False

    def __str__(self) -> str:
        parts = f", k in {self.parts} parts" if self.parts > 1 else ""
        shape = f"{self.rows} x {self.columns} x {self.depth}"
        return f"{shape}, {self.warps} warps, {self.stages} stages{parts}{', persistent' * self.persistent}"


class _Factor(NamedTuple):
    matrices: Buffer
    transposed: bool


def count_tiles(problem: GemmProblem, tile: TritonTile) -> int:
    return tile.parts * math.prod(problem.batch) * ceil_div(problem.m, tile.rows) * ceil_div(problem.n, tile.columns)


def part_steps(problem: GemmProblem, tile: TritonTile) -> int:
    return ceil_div(problem.k, tile.depth * tile.parts)


def stage_bytes(problem: GemmProblem, tile: TritonTile) -> int:
    return (tile.rows + tile.columns) * tile.depth * problem.a.itemsize


def multiplies_from_shared_memory(problem: GemmProblem, target: Target, rows: int) -> bool:
    """Whether the products are those of Hopper or Blackwell, which read their operands in place."""
    has_them = target.capability is not None and (9, 0) <= target.capability < (12, 0)
    return has_them and rows >= WARPGROUP_ROWS and not problem.full_precision


def copied_operands(problem: GemmProblem, target: Target, tile: TritonTile) -> tuple[bool, bool]:
    """Whether A and B are first transposed by a copy.

    Products from shared memory read tf32 only with k contiguous. If Triton transposes each step, they take three times
    as long.
    """
    needs_k_last = problem.a.itemsize == 4 and multiplies_from_shared_memory(problem, target, tile.rows)
    return needs_k_last and problem.transpose_a, needs_k_last and not problem.transpose_b


def _store_columns(problem: GemmProblem, tile: TritonTile) -> int:
    """A tile is finished in pieces, which bounds the registers and the shared memory that its epilogue takes."""
    fitting = _STORE_BYTES // (tile.rows * _staged_itemsize(problem, tile))
    return min(tile.columns, max(_NARROWEST_STORE, 1 << fitting.bit_length() - 1))


def _staged_itemsize(problem: GemmProblem, tile: TritonTile) -> int:
    """The bytes that each element of a piece may take in shared memory. A residual may be there as float32."""
    if tile.parts > 1:
        return 4
    return problem.out.itemsize * (1 + problem.return_preactivation) + 4 * bool(problem.residual)


def shared_bytes(problem: GemmProblem, target: Target, tile: TritonTile) -> int:
    """At least what Triton takes. Operands that go through registers need one buffer fewer than there are stages."""
    buffers = tile.stages - (not multiplies_from_shared_memory(problem, target, tile.rows))
    ring = buffers * stage_bytes(problem, tile)
    store = tile.rows * _store_columns(problem, tile) * _staged_itemsize(problem, tile)
    return (ring + store if tile.persistent else max(ring, store)) + _BARRIER_BYTES


def plan_gemm(original: GemmProblem, target: Target, tile: TritonTile) -> Plan:
    problem = fold_batch(original)
    builder = PlanBuilder()
    a, b = builder.operand(problem.a), builder.operand(problem.b)
    bias, residual = map(builder.optional_operand, (problem.bias, problem.residual))
    out = builder.result(original.out).viewed_as(problem.out.shape)
    preactivation = builder.result(original.out).viewed_as(problem.out.shape) if problem.return_preactivation else None
    final = Epilogue(out, preactivation, bias, residual, problem.activation)
    summary = str(tile) + ", the batch as further rows" * (problem.m != original.m)
    if problem.a.dtype == "float32":
        summary += ", in full float32" if problem.full_precision else ", in tf32"

    factors = []
    copies = copied_operands(problem, target, tile)
    for name, buffer, transposed, copied in zip(
        "ab", (a, b), (problem.transpose_a, problem.transpose_b), copies, strict=True
    ):
        matrices = _transposed_copy(builder, buffer, target) if copied else _padded(builder, buffer)
        factors.append(_Factor(matrices, transposed != copied))
        if copied:
            summary += f", {name} transposed by a copy"
        elif row_padding(buffer.array):
            summary += f", rows of {name} padded by a copy"

    if tile.parts == 1:
        builder.launch(_product(problem, target, tile, factors, final))
    else:
        parts = builder.scratch(parts_array(tile.parts, problem.out))
        builder.launch(_product(problem, target, tile, factors, Epilogue(parts)))
        builder.launch(_sum_parts(parts, final, target))
    return builder.build(summary)


def _padded(builder: PlanBuilder, operand: Buffer) -> Buffer:
    """Rows that do not start at multiples of 16 bytes could be neither copied asynchronously nor read in vectors."""
    padding = row_padding(operand.array)
    builder.pad(operand, padding)
    batch, rows, columns = _as_matrices(operand).array.shape
    return operand.viewed_as((batch, rows, columns + padding))


def _transposed_copy(builder: PlanBuilder, operand: Buffer, target: Target) -> Buffer:
    """Its rows are padded with zeros too."""
    source = _as_matrices(operand)
    batch, columns, rows = source.array.shape
    columns += row_padding(replace(source.array, shape=(columns,)))
    copy = builder.scratch(replace(source.array, shape=(batch, rows, columns)))
    box, tile_rows, tile_columns = (
        (1, _COPY_SIZE, _COPY_SIZE),
        ceil_div(rows, _COPY_SIZE),
        ceil_div(columns, _COPY_SIZE),
    )
    launch = triton_launch(
        f"jaxkern_transpose_triton_{rows}x{columns}",
        "triton_gemm.transpose",
        target,
        Constants.of(size=_COPY_SIZE, Raster=Constants.of(rows=tile_rows, columns=tile_columns, band=1)),
        arguments={"source": tiles_of(source, box, target, tma=False), "copy": tiles_of(copy, box, target, tma=False)},
        grid=(batch * tile_rows * tile_columns, 1, 1),
        warps=_COPY_WARPS,
        stages=1,
        shared_bytes=_COPY_SIZE**2 * source.array.itemsize,
    )
    builder.launch(launch)
    return copy


def _product(
    problem: GemmProblem, target: Target, tile: TritonTile, factors: Sequence[_Factor], epilogue: Epilogue
) -> Launch:
    a, b = factors
    tiles = count_tiles(problem, tile)
    ctas = even_grid(tiles, target.sm_count) if tile.persistent else tiles
    tile_rows = ceil_div(problem.m, tile.rows)
    a_bytes, b_bytes = (extent * problem.k // tile.parts * problem.a.itemsize for extent in (problem.m, problem.n))
    band = raster_band(tile_rows, a_bytes, b_bytes, target.l2_partition_bytes)
    constants = Constants.of(
        rows=tile.rows,
        columns=tile.columns,
        depth=tile.depth,
        batch=math.prod(problem.batch),
        steps=ceil_div(problem.k, tile.depth),
        parts=tile.parts,
        part_steps=part_steps(problem, tile),
        tiles=tiles,
        ctas=ctas,
        precision=Symbol("ieee" if problem.full_precision else "tf32"),
        A=Constants.of(transposed=a.transposed, batch=broadcast_terms(problem.a.shape[:-2], problem.batch)),
        B=Constants.of(transposed=b.transposed, batch=broadcast_terms(problem.b.shape[:-2], problem.batch)),
        Raster=Constants.of(rows=tile_rows, columns=ceil_div(problem.n, tile.columns), band=band),
        Epilogue=_epilogue_constants(epilogue),
    )

    def tiles_of_factor(factor: _Factor, rows: int, columns: int) -> Tiles:
        box = (1, columns, rows) if factor.transposed else (1, rows, columns)
        # Scalar products cannot read TMA's swizzled tiles in place, and Triton would copy each once more.
        return tiles_of(factor.matrices, box, target, tma=not problem.full_precision, on_grid=True)

    arguments: dict[str, Argument] = {
        "a": tiles_of_factor(a, tile.rows, tile.depth),
        "b": tiles_of_factor(b, tile.depth, tile.columns),
        "epilogue": _epilogue_arguments(epilogue, (1, tile.rows, _store_columns(problem, tile)), target, tma=True),
    }
    shape = f"{problem.a.dtype}_{problem.m}x{problem.n}x{problem.k}_{problem.layout}_{tile.rows}x{tile.columns}"
    return triton_launch(
        "_".join(["jaxkern_gemm_triton", shape, *problem.epilogue]),
        "triton_gemm.gemm",
        target,
        constants,
        arguments=arguments,
        grid=(ctas, 1, 1),
        warps=tile.warps,
        stages=tile.stages,
        shared_bytes=shared_bytes(problem, target, tile),
    )


def _sum_parts(parts: Buffer, epilogue: Epilogue, target: Target) -> Launch:
    count, *batch, m, n = parts.array.shape
    box = (1, _SUM_ELEMENTS // _SUM_COLUMNS, _SUM_COLUMNS)
    rows, columns = ceil_div(m, box[1]), ceil_div(n, box[2])
    constants = Constants.of(
        rows=box[1],
        columns=box[2],
        batch=math.prod(batch),
        parts=count,
        Raster=Constants.of(rows=rows, columns=columns, band=1),
        Epilogue=_epilogue_constants(epilogue),
    )
    return triton_launch(
        f"jaxkern_sum_{count}_parts_triton",
        "triton_gemm.sum_parts",
        target,
        constants,
        arguments={
            "parts": tiles_of(_as_matrices(parts), box, target, tma=False, on_grid=True),
            "epilogue": _epilogue_arguments(epilogue, box, target, tma=False),
        },
        grid=(math.prod(batch) * rows * columns, 1, 1),
        warps=_SUM_WARPS,
        stages=1,
        shared_bytes=_SUM_ELEMENTS * parts.array.itemsize,
    )


def _as_matrices(buffer: Buffer) -> Buffer:
    *batch, rows, columns = buffer.array.shape
    return buffer.viewed_as((math.prod(batch), rows, columns))


def _epilogue_arguments(epilogue: Epilogue, box: tuple[int, ...], target: Target, *, tma: bool) -> Argument:
    out, preactivation = (
        buffer and tiles_of(_as_matrices(buffer), box, target, tma=tma)
        for buffer in (epilogue.out, epilogue.preactivation)
    )
    return {"out": out, "preactivation": preactivation, "bias": epilogue.bias, "residual": epilogue.residual}


def _epilogue_constants(epilogue: Epilogue) -> Constants:
    shared = epilogue.constants()
    activation = Symbol(epilogue.activation or "identity")
    return Constants.of(activation=activation, **{name: shared[name] for name in ("m", "n", "Bias", "Residual")})
