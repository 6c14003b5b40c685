// Which tiles a CTA takes, and which part of the score matrix each of them sees.
//
// A tile's rows stay in shared memory while blocks of columns stream past them. The rows are queries and the columns
// keys, except in the kernel for the gradients of keys and values, where the plan says `transposed`.
#pragma once
#include "raster.cuh"
#include "wgmma.cuh"

// Per-sequence values on the device. The plan says which exist.
struct Sequences {
  const int* query_lengths;
  const int* key_lengths;
  const int* query_offsets;
};

template <class Layout>
DEVICE int sequence_value(const int* values, u32 batch, int low, int high) {
  if constexpr (!Layout::present) return Layout::fixed;
  return min(max(values[broadcast_index(batch, typename Layout::batch{})], low), high);
}

struct Rows {
  int batch, head, first;
  int live_end;   // Rows from here on are padding.
  int out_batch;  // Differs from `batch` where the columns are split, and each part has a result of its own.
};

// Blocks are cut backwards from `end`. So none reaches into the padding, whatever that holds, and the blocks of a
// tile of queries end on the causal diagonal. The lowest block may start below 0, where TMA supplies zeros.
struct Columns {
  int begin, end;
  int diagonal;  // The column at the same position as the tile's first row.

  DEVICE bool is_empty() const { return end <= begin; }
};

struct Tile {
  Rows rows;
  Columns columns;
};

// Walks a tile's blocks, once for each query head that shares its keys when those are the rows.
template <class Plan>
class BlockCursor {
 public:
  BlockCursor() = default;
  DEVICE explicit BlockCursor(Columns columns) : columns_(columns), first_(columns.end - Plan::block_columns) {}

  DEVICE int first_column() const { return first_; }
  DEVICE int head(Rows rows) const { return rows.head * Plan::passes + pass_; }
  DEVICE int diagonal() const { return columns_.diagonal; }

  DEVICE bool is_last() const { return ends_pass() && (Plan::passes == 1 || pass_ == Plan::passes - 1); }
  DEVICE void advance() {
    if (Plan::passes > 1 && ends_pass()) first_ = columns_.end, ++pass_;
    first_ -= Plan::block_columns;
  }

 private:
  DEVICE bool ends_pass() const { return first_ <= (Plan::transposed ? columns_.begin : 0); }

  Columns columns_;
  int first_, pass_ = 0;
};

// Hands out the CTA's tiles: in strides of the grid, from the plan's balanced table, or first come, first served
// when only the device knows their costs. Called by a whole warp.
template <class Plan>
class TileQueue {
  using Order = typename Plan::Order;

 public:
  DEVICE TileQueue(int* order, Sequences sequences)
      : order_(order),
        sequences_(sequences),
        position_(blockIdx.x),
        next_(Order::listed ? order[position_] : position_) {}

  DEVICE bool is_empty() const { return next_ >= Order::tiles; }

  DEVICE Tile pop() {
    const Tile tile = describe(next_);
    position_ += Order::ctas;
    if constexpr (Order::listed) {
      next_ = order_[position_];
    } else if constexpr (Order::counted) {
      next_ = Order::ctas + uniform(lane_index() == 0 ? atomicAdd(order_, 1) : 0);
    } else {
      next_ = position_;
    }
    return tile;
  }

 private:
  DEVICE Tile describe(u32 index) const {
    const Cell cell = banded<Order::heads, Order::tiles_per_head, Order::band, false>(index);
    const int batch = cell.row / Plan::row_heads, head = cell.row % Plan::row_heads, part = cell.column % Order::parts;
    const int first = Order::first_row + int(cell.column / Order::parts) * Order::row_step;

    const int queries = sequence_value<typename Plan::QueryLengths>(sequences_.query_lengths, batch, 0, Plan::queries);
    const int keys = sequence_value<typename Plan::KeyLengths>(sequences_.key_lengths, batch, 0, Plan::keys);
    const int offset =
        sequence_value<typename Plan::QueryOffsets>(sequences_.query_offsets, batch, -Plan::queries, Plan::keys);

    const int live_end = min(Plan::transposed ? keys : queries, first + Plan::tile_rows);
    Columns columns;
    if constexpr (Plan::transposed) {
      const int end = queries - part * Order::part_columns, diagonal = first - offset;
      columns = {max(max(0, end - Order::part_columns), Plan::causal ? diagonal : 0), end, diagonal};
    } else {
      columns = {0, Plan::causal ? min(keys, live_end + offset) : keys, first + offset};
    }
    if (live_end <= max(first, 0)) columns.end = 0;
    return {{batch, head, first, live_end, part * Plan::batch + batch}, columns};
  }

  int* order_;
  Sequences sequences_;
  u32 position_, next_;
};

// Hides the scores that the rows of a consumer warp may not see. Most blocks take no branch here.
template <class Plan>
DEVICE void mask_scores(Fragment<Plan::block_columns>& scores, const BlockCursor<Plan>& block, u32 warp) {
  const auto hide_if = [&](auto is_hidden) {
    UNROLL for (int half = 0; half < 2; ++half) {
      scores.for_each(half, [&](float& x, int column) { x = is_hidden(half, column) ? minus_infinity() : x; });
    }
  };
  // Columns count from the block's first, and within the tests from this thread's first.
  const int diagonal = block.diagonal() + int(warp) * WARP_ROWS - block.first_column();
  const auto own_diagonal = [&](int half) { return diagonal + int(scores.row(half) - scores.first_column()); };
  if constexpr (Plan::causal && Plan::transposed) {
    if (diagonal + WARP_ROWS > 1) hide_if([&](int half, int column) { return column < own_diagonal(half); });
  } else if constexpr (Plan::causal) {
    if (diagonal < Plan::block_columns - 1) hide_if([&](int half, int column) { return column > own_diagonal(half); });
  }
  if (Plan::masks_below_zero && block.first_column() < 0) {
    const int zero = -block.first_column() - int(scores.first_column());
    hide_if([&](int, int column) { return column < zero; });
  }
}
