// Which tiles of queries a CTA takes, and which keys each of them sees.
#pragma once
#include "raster.cuh"
#include "wgmma.cuh"

// Per-sequence values on the device. The plan says which exist.
struct Sequences {
  const int* query_lengths;
  const int* key_lengths;
  const int* query_offsets;
};

struct QueryRows {
  int batch, head, first, live_end;  // Rows from `live_end` on are padding, and see no key.
};

// A tile's keys are cut into blocks backwards from the last visible one. So no block reaches into the padding,
// whatever it holds, and the causal diagonal always lies at a block's end. The lowest block may start below key 0,
// where TMA supplies zeros.
struct KeyBlocks {
  int end;
  int diagonal;  // The key position of the tile's first query.

  DEVICE bool is_empty() const { return end <= 0; }
};

struct Tile {
  QueryRows rows;
  KeyBlocks keys;
};

// Hands out the CTA's tiles: in strides of the grid, from the plan's balanced table, or first come, first served
// when only the device knows their costs. Called by a whole warp.
template <class Plan>
class TileQueue {
  using Order = typename Plan::Order;

 public:
  DEVICE TileQueue(int* order, Sequences sequences)
      : order_(order), sequences_(sequences), position_(blockIdx.x), next_(Order::listed ? order[position_] : position_) {}

  DEVICE bool is_empty() const { return next_ >= Order::tiles; }

  DEVICE Tile pop() {
    const Tile tile = describe(next_);
    position_ += Order::ctas;
    if constexpr (Order::listed) {
      next_ = order_[position_];
    } else if constexpr (Order::counted) {
      next_ = Order::ctas + __shfl_sync(ALL_LANES, lane_index() == 0 ? atomicAdd(order_, 1) : 0, 0);
    } else {
      next_ = position_;
    }
    return tile;
  }

 private:
  template <class Layout>
  static DEVICE int read(const int* values, u32 batch, int low, int high) {
    if constexpr (!Layout::present) return Layout::fixed;
    return min(max(values[broadcast_index(batch, typename Layout::batch{})], low), high);
  }

  // Last queries first: under a causal mask they are the longest.
  DEVICE Tile describe(u32 index) const {
    const Cell cell = banded<Order::heads, Order::tiles_per_head, Order::band, false>(index);
    const int batch = cell.row / Plan::heads, head = cell.row % Plan::heads;
    const int first = Order::last_tile_row - int(cell.column) * Plan::tile_queries;

    const int queries = read<typename Plan::QueryLengths>(sequences_.query_lengths, batch, 0, Plan::queries);
    const int keys = read<typename Plan::KeyLengths>(sequences_.key_lengths, batch, 0, Plan::keys);
    const int offset = read<typename Plan::QueryOffsets>(sequences_.query_offsets, batch, -Plan::queries, Plan::keys);

    const int live_end = min(queries, first + Plan::tile_queries);
    const int key_end = live_end <= max(first, 0) ? 0 : Plan::causal ? min(keys, live_end + offset) : keys;
    return {{batch, head, first, live_end}, {key_end, first + offset}};
  }

  int* order_;
  Sequences sequences_;
  u32 position_, next_;
};

// Hides the scores of the block at `first_key` that a warp's queries may not see. `position` is its first query's.
// Most blocks take neither branch.
template <class Plan>
DEVICE void mask_scores(Fragment<Plan::block_keys>& scores, int first_key, int position) {
  const int own_first_key = first_key + scores.first_column();
  if (Plan::causal && first_key + Plan::block_keys - 1 > position) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const int last_visible = position + int(scores.row(half)) - own_first_key;
      scores.for_each(half, [&](float& x, int column) { x = column > last_visible ? minus_infinity() : x; });
    }
  }
  if (Plan::ragged_keys && first_key < 0) {
    UNROLL for (int half = 0; half < 2; ++half) {
      scores.for_each(half, [&](float& x, int column) { x = column < -own_first_key ? minus_infinity() : x; });
    }
  }
}
