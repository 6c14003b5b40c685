"""Quantizes one tile for each program, and its transpose too. `jaxkern/plan/quantize.py` defines the arithmetic."""
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators

import triton
import triton.language as tl

from jaxkern.kernels.triton_common import broadcast_index

MANTISSA_BITS = tl.constexpr(23)
INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def _bits(x):
    return x.to(tl.int32, bitcast=True)


@triton.jit
def _float(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _magnitude(x):
    """As integers, magnitudes keep their order, and NaN is the largest."""
    return _bits(x) & 0x7FFFFFFF


@triton.jit
def _scales(largest, plan: tl.constexpr):
    """Each block's scale as it is stored, and its reciprocal."""
    top = tl.full(largest.shape, plan.largest, tl.float32)
    scales = _bits(tl.div_rn(_float(tl.maximum(largest, plan.smallest_maximum_bits)), top))
    if plan.power_of_two:
        scales = (scales + ((1 << MANTISSA_BITS) - 1)) & INFINITY_BITS
    scales = tl.where(largest < INFINITY_BITS, scales, 0x7FC00000)
    reciprocals = tl.div_rn(tl.full(largest.shape, 1, tl.float32), _float(scales))
    stored = (scales >> MANTISSA_BITS).to(tl.uint8) if plan.power_of_two else _float(scales)
    return stored, reciprocals


@triton.jit
def _fp8_bits(x, plan: tl.constexpr):
    if plan.converts:
        bits = x.to(tl.float8e4nv if plan.mantissa_bits == 3 else tl.float8e5).to(tl.uint8, bitcast=True)
    else:
        # Adding a power of two whose last bit is worth one step of the format rounds to a count of such steps.
        dropped: tl.constexpr = MANTISSA_BITS - plan.mantissa_bits
        lowest: tl.constexpr = (plan.min_exponent + 127) << MANTISSA_BITS
        magnitude = _magnitude(x)
        exponent = tl.maximum(magnitude & INFINITY_BITS, lowest)
        addend = exponent + (dropped << MANTISSA_BITS)
        code = _bits(_float(magnitude) + _float(addend)) - addend + ((exponent - lowest) >> dropped)
        bits = tl.where(magnitude > INFINITY_BITS, 0x7F, code | ((_bits(x) >> 24) & 0x80)).to(tl.uint8)
    return bits


@triton.jit
def quantize(x, spans, long_maxima, values, scales, transposed_values, transposed_scales, plan: tl.constexpr):
    column_tile = (tl.program_id(0) % plan.column_tiles).to(tl.int64)
    row_tile = (tl.program_id(0) // plan.column_tiles % plan.row_tiles).to(tl.int64)
    batch = (tl.program_id(0) // plan.column_tiles // plan.row_tiles).to(tl.int64)
    down, across = tl.arange(0, plan.tile_rows), tl.arange(0, plan.padded_tile_columns)
    padded_rows, columns = row_tile * plan.tile_rows + down, column_tile * plan.tile_columns + across
    has_column = (across < plan.tile_columns) & (columns < plan.columns)
    if spans is None:
        rows = padded_rows
        has_row = rows < plan.rows
        has_padded_row = has_row
        is_grouped = True
    else:
        span = spans + (broadcast_index(batch, plan.spans_batch) * plan.row_tiles + row_tile) * 3
        rows = tl.load(span).to(tl.int64) + down
        has_row = down < tl.load(span + 1)
        is_grouped = tl.load(span + 2) != 0
        has_padded_row = tl.full(down.shape, True, tl.int1) & is_grouped

    exists = has_row[:, None] & has_column[None, :]
    within = rows[:, None] * plan.columns + columns[None, :]
    matrix_size: tl.constexpr = plan.rows * plan.columns
    tile = tl.load(x + broadcast_index(batch, plan.x_batch) * matrix_size + within, exists, other=0).to(tl.float32)

    if plan.has_long_blocks and values is None:
        tl.atomic_max(long_maxima + row_tile, tl.max(_magnitude(tile)), sem="relaxed")
    elif plan.block_rows > 1:
        stored, reciprocals = _scales(tl.max(tl.max(_magnitude(tile), 1, keep_dims=True), 0, keep_dims=True), plan)
        bits = _fp8_bits(tile * reciprocals, plan)
        origin = tl.zeros((1, 1), tl.int64) + batch * (plan.row_tiles * plan.column_tiles)
        if values is not None:
            tl.store(values + batch * matrix_size + within, bits, exists)
            tl.store(scales + origin + row_tile * plan.column_tiles + column_tile, stored)
        if transposed_values is not None:
            tl.store(transposed_scales + origin + column_tile * plan.row_tiles + row_tile, stored)
    else:
        if values is not None:
            blocks = tile.reshape(plan.tile_rows, plan.segments, plan.padded_tile_columns // plan.segments)
            largest = tl.load(long_maxima + rows[:, None]) if plan.has_long_blocks else tl.max(_magnitude(blocks), 2)
            stored, reciprocals = _scales(largest, plan)
            bits = _fp8_bits(blocks * reciprocals[:, :, None], plan).reshape(tile.shape)
            tl.store(values + batch * matrix_size + within, bits, exists)
            segments = column_tile * plan.segments + tl.arange(0, plan.segments)
            places = (batch * plan.rows + rows[:, None]) * plan.scale_columns + segments[None, :]
            tl.store(scales + places, stored, has_row[:, None] & (segments < plan.scale_columns)[None, :])
        if transposed_values is not None:
            of_columns, column_reciprocals = _scales(tl.max(_magnitude(tile), 0), plan)
            bits = _fp8_bits(tile * column_reciprocals[None, :], plan)
            column_places = (batch * plan.columns + columns) * plan.transposed_scale_columns + row_tile
            tl.store(transposed_scales + column_places, of_columns, has_column & is_grouped)
    if transposed_values is not None:
        transposed = (batch * plan.columns + columns[:, None]) * plan.padded_rows + padded_rows[None, :]
        tl.store(transposed_values + transposed, bits.T, has_column[:, None] & has_padded_row[None, :])
