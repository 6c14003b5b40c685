"""Plans `triton_quantize.py`."""

import struct
from dataclasses import replace

from jaxkern.plan.arithmetic import ceil_div
from jaxkern.plan.launch import Constants
from jaxkern.plan.plan import Buffer, Plan, PlanBuilder
from jaxkern.plan.quantize import FORMATS, QuantizeProblem
from jaxkern.plan.quantize_tiles import EDGE, Tiling, declare_passes
from jaxkern.plan.target import Target
from jaxkern.plan.triton_launch import WARP_THREADS, triton_launch

_TILE_ELEMENTS = 4096  # Unless the tile is square or a row is longer.
_THREAD_ELEMENTS = 32


def tiling_of(problem: QuantizeProblem) -> Tiling:
    return Tiling.of(problem, EDGE * EDGE)


def plan_quantize(problem: QuantizeProblem, target: Target) -> Plan:
    tiling, fp8 = tiling_of(problem), FORMATS[problem.dtype]
    seen, width = tiling.problem, 1 << (tiling.tile_columns - 1).bit_length()
    tile_rows = EDGE if tiling.is_square else max(_TILE_ELEMENTS // width, 1)
    constants = Constants.of(
        **tiling.constants(tile_rows),
        tile_rows=tile_rows,
        padded_tile_columns=width,
        segments=tiling.segments,
        padded_rows=seen.padded_rows,
        scale_columns=ceil_div(seen.columns, tiling.block[1]),
        transposed_scale_columns=ceil_div(seen.padded_rows, tiling.block[1]),
        smallest_maximum_bits=struct.unpack("i", struct.pack("f", fp8.largest * fp8.smallest_scale))[0],
        mantissa_bits=fp8.mantissa_bits,
        min_exponent=fp8.min_exponent,
        # Before Hopper, Triton has no such conversion, or one that rounds twice.
        converts=target.capability is not None and target.capability >= (9, 0),
    )
    builder = PlanBuilder()
    for each in declare_passes(problem, tiling, "triton", builder):
        launch = triton_launch(
            each.name,
            "triton_quantize.quantize",
            target,
            constants,
            arguments={name: buffer and _fp8_as_bytes(buffer) for name, buffer in each.arguments.items()},
            grid=(tiling.tiles(tile_rows), 1, 1),
            warps=tile_rows * width // (_THREAD_ELEMENTS * WARP_THREADS),
            stages=1,
            shared_bytes=tile_rows * width * 4,
        )
        builder.launch(launch)
    return builder.build(tiling.summary(tile_rows))


def _fp8_as_bytes(buffer: Buffer) -> Buffer:
    """Triton has no e8m0, and before sm_89 no e4m3."""
    return replace(buffer, array=replace(buffer.array, dtype="uint8")) if buffer.array.itemsize == 1 else buffer
