// activation(product + bias) + residual, in float32 and rounded once, and the store of that result.
#pragma once
#include "activation.cuh"
#include "staging.cuh"

// Where a tile, or a warp's part of one, starts in the result.
struct Origin {
  u32 batch, row, column;
};

// A thread's view of one row of the bias or the residual, which may be broadcast along any axis.
template <class Plan, class Layout>
class AddendRow {
  using T = typename Layout::Element;
  struct alignas(2 * sizeof(T)) Pair {
    T low, high;
  };

 public:
  // Rows past the edge repeat the last one: the store drops them.
  DEVICE AddendRow(const T* array, Origin at)
      : first_(array + broadcast_index(at.batch, typename Layout::batch{}) * i64(Layout::batch_stride) +
               min(at.row, u32(Plan::m - 1)) * i64(Layout::row_stride) + at.column * i64(Layout::column_stride)),
        live_columns_(int(Plan::n - at.column)) {}

  DEVICE float2 pair(int column) const {
    if constexpr (Layout::column_stride == 1 && Plan::n % 2 == 0) {
      const Pair pair = is_live(column) ? *reinterpret_cast<const Pair*>(first_ + column) : Pair{};
      return {widen(pair.low), widen(pair.high)};
    } else {
      return {element(column), element(column + 1)};
    }
  }

  DEVICE void prefetch(int column) const {
    if (is_live(column)) asm volatile("prefetch.global.L2 [%0];" ::"l"(first_ + column * Layout::column_stride));
  }

 private:
  DEVICE bool is_live(int column) const { return !Plan::ragged_columns || column < live_columns_; }
  DEVICE float element(int column) const {
    return is_live(column) ? widen(first_[column * Layout::column_stride]) : 0.f;
  }

  const T* first_;
  int live_columns_;
};

// One warp's epilogue. With a deferred store a finished tile waits here, rounded, and leaves a panel at a time under the
// next tile's first steps. A staged residual then takes its place in the same registers, under the steps after those.
template <class Plan>
class Epilogue {
  using T = typename Plan::Output;
  using Stage = Staging<T, typename Plan::Staging>;
  using Accumulator = Fragment<Plan::tile_columns>;
  using Bias = typename Plan::Bias;
  using Residual = typename Plan::Residual;
  static constexpr int PANELS_PER_BLOCK = (Plan::tile_columns + Stage::COLUMNS - 1) / Stage::COLUMNS;
  static constexpr int PANELS = Plan::row_blocks * PANELS_PER_BLOCK;

 public:
  struct Arrays {
    const TensorMap& out_map;
    const TensorMap& residual_map;
    T* out;
    const typename Bias::Element* bias;
    const typename Residual::Element* residual;
  };

  DEVICE Epilogue(Arrays arrays, u32 warp) : arrays_(arrays), staging_(warp) {}

  static DEVICE void init(u32 warps) {
    if (Plan::staged_residual) Stage::init(warps);
  }

  // Brings what `finish` will read into the L2, a main loop ahead of time.
  DEVICE void prefetch(Origin at) const {
    prefetch<Bias>(arrays_.bias, at);
    UNROLL for (int block = 0; block < Plan::row_blocks; ++block) {
      prefetch<Residual>(arrays_.residual, {at.batch, at.row + block * MMA_ROWS, at.column});
    }
  }

  // Called after each of the first `Plan::overlapped_steps` steps of the tile at `at`.
  DEVICE void work_under_step(int step, Origin at) {
    if (step < PANELS) store_panel(step);
    if constexpr (Plan::staged_residual) {
      if (step >= PANELS) {
        const int panel = step - PANELS;
        staging_.receive(result_[panel / PANELS_PER_BLOCK].from_column(first_column(panel)));
      }
      if (const int panel = step + 1 - PANELS; panel >= 0 && panel < PANELS) {
        const u32 batch = broadcast_index(at.batch, typename Residual::batch{});
        staging_.request(arrays_.residual_map, {int(at.column + first_column(panel)),
                                                int(at.row + panel / PANELS_PER_BLOCK * MMA_ROWS), int(batch)});
      }
    }
  }

  // Without a deferred store each panel leaves as soon as it is ready, so few registers are needed beside the product.
  DEVICE void finish(Accumulator (&product)[Plan::row_blocks], Origin at) {
    origin_ = at;
    const u32 column = at.column + Accumulator::first_column();
    const AddendRow<Plan, Bias> bias(arrays_.bias, {at.batch, 0, column});
    UNROLL for (int block = 0; block < Plan::row_blocks; ++block) {
      const u32 row = at.row + block * MMA_ROWS;
      const AddendRow<Plan, Residual> residual[2] = {{arrays_.residual, {at.batch, row + Accumulator::row(0), column}},
                                                     {arrays_.residual, {at.batch, row + Accumulator::row(1), column}}};
      UNROLL for (int pair = 0; pair < Accumulator::PAIRS; ++pair) {
        UNROLL for (int half = 0; half < 2; ++half) {
          float2 x = {product[block].at(half, pair, 0), product[block].at(half, pair, 1)};
          if constexpr (Bias::present) x = add(x, bias.pair(8 * pair));
          x = {Plan::Activation::of(x.x), Plan::Activation::of(x.y)};
          if constexpr (Plan::staged_residual) {
            x = add(x, unpack<typename Residual::Element>(result_[block].words[2 * pair + half]));
          }
          if constexpr (Residual::present && !Plan::staged_residual) x = add(x, residual[half].pair(8 * pair));
          result_[block].set(half, pair, x.x, x.y);
        }
        const int end = 8 * pair + 8;
        if (!Plan::deferred_store && (end % Stage::COLUMNS == 0 || end == Plan::tile_columns)) {
          store_panel(block * PANELS_PER_BLOCK + 8 * pair / Stage::COLUMNS);
        }
      }
    }
  }

  DEVICE void flush() {
    if constexpr (Plan::deferred_store) {
      UNROLL for (int panel = 0; panel < PANELS; ++panel) store_panel(panel);
    }
    staging_.finish();
  }

 private:
  // A block's last panel ends at the tile's edge and may overlap the one before, so one box shape serves any width.
  static DEVICE int first_column(int panel) {
    return min(panel % PANELS_PER_BLOCK * Stage::COLUMNS, Plan::tile_columns - Stage::COLUMNS);
  }

  DEVICE void store_panel(int panel) {
    const int block = panel / PANELS_PER_BLOCK, first = first_column(panel);
    const u32 row = origin_.row + block * MMA_ROWS, column = origin_.column + first;
    if (row >= Plan::m || column >= Plan::n) return;
    const u32* words = result_[block].from_column(first);
    if constexpr (Plan::aligned_output) {
      staging_.store(arrays_.out_map, Corner3{int(column), int(row), int(origin_.batch)}, words);
    } else {
      T* corner = arrays_.out + (i64(origin_.batch) * Plan::m + row) * Plan::n + column;
      staging_.store_unaligned(corner, Plan::n, Plan::m - row, Plan::n - column, words);
    }
  }

  static DEVICE float2 add(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }

  template <class Layout>
  static DEVICE void prefetch(const typename Layout::Element* array, Origin at) {
    if constexpr (Layout::present) {
      constexpr int LINE = 128 / sizeof(typename Layout::Element);
      const AddendRow<Plan, Layout> row(array, {at.batch, at.row + lane_index() % WARP_ROWS, at.column});
      for (int column = lane_index() / WARP_ROWS * LINE; column < Plan::tile_columns; column += 2 * LINE) {
        row.prefetch(column);
      }
    }
  }

  Arrays arrays_;
  Stage staging_;
  Packed<T, Plan::tile_columns> result_[Plan::row_blocks];
  Origin origin_ = {0, Plan::m, 0};  // Past the edge, so nothing is stored before the first tile.
};
