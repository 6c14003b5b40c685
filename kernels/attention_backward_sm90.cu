// The gradients of attention on Hopper. With P = exp(S - residual) and dS = P (dP - D):
//
//   rows      columns   S       dP       key side      value side
//   queries   keys      Q K^T   dO V^T   dQ += dS K
//   keys      queries   K Q^T   V dO^T   dK += dS Q    dV += P dO
//
// Both lines are this kernel, whose operands are named by side: Q and K are the key side, dO and V the value side.
// Every gradient is summed in one warpgroup's registers, in a fixed order. Computing S and dP twice buys that: no
// atomics, no float32 buffer to clear and convert, and the same bits on every run.
//
// As in the forward kernel, consumers take turns on one stream of blocks. A turn starts the block before's gradients,
// then this block's S and dP.
#include "attention_io.cuh"
#include "plan.cuh"

using Element = Plan::Element;
using KeySideRows = TileOperand<Plan, Plan::KeySideRows>;
using ValueSideRows = Operand<Plan::ValueSideRows>;
using KeySideColumns = Operand<Plan::KeySideColumns>;
using ValueSideColumns = Operand<Plan::ValueSideColumns>;
using ColumnTerms = Ring<Plan::ColumnTerms>;
using KeySideGradient = Result<Plan, Plan::KeySideGradient>;
using ValueSideGradient = Result<Plan, Plan::ValueSideGradient>;

constexpr bool KEY_SIDE = Plan::KeySideGradient::present, VALUE_SIDE = Plan::ValueSideGradient::present;

struct Inputs {
  const TensorMap &key_side_rows, &value_side_rows, &key_side_columns, &value_side_columns;
};

struct Gradients {
  KeySideGradient key_side;
  ValueSideGradient value_side;
};

// A query's residual in base 2 and its D, from attention_terms.cu. Queries that do not exist get zeros, which are
// harmless beside the zeros that TMA supplies for them.
DEVICE float2 query_terms(const float2* terms, int batch, int head, int query) {
  return u32(query) < Plan::queries ? terms[(i64(batch) * Plan::heads + head) * Plan::queries + query] : float2{};
}

// A stage of ColumnTerms.
struct BlockTerms {
  float residual[Plan::block_columns], d[Plan::block_columns];
};

DEVICE void load_terms(ColumnTerms& ring, const float2* terms, int batch, int head, int first) {
  static_assert(sizeof(BlockTerms) == Plan::ColumnTerms::stage_bytes);
  constexpr int ROUNDS = (Plan::block_columns + WARP_THREADS - 1) / WARP_THREADS;
  float2 loaded[ROUNDS];
  UNROLL for (int round = 0; round < ROUNDS; ++round) {
    loaded[round] = query_terms(terms, batch, head, first + round * WARP_THREADS + lane_index());
  }
  ring.wait_empty();
  BlockTerms& stage = shared_object<BlockTerms>(ring.data());
  UNROLL for (int round = 0; round < ROUNDS; ++round) {
    if (const u32 column = round * WARP_THREADS + lane_index(); column < Plan::block_columns) {
      stage.residual[column] = loaded[round].x;
      stage.d[column] = loaded[round].y;
    }
  }
  __syncwarp();
  ring.full().arrive_if(lane_index() == 0);
  ring.advance();
}

DEVICE void produce(Inputs maps, Gradients gradients, const float2* terms, TileQueue<Plan> tiles) {
  KeySideRows key_side_rows;
  ValueSideRows value_side_rows;
  KeySideColumns key_side_columns;
  ValueSideColumns value_side_columns;
  ColumnTerms column_terms;
  while (!tiles.is_empty()) {
    const Tile tile = tiles.pop();
    const Rows rows = tile.rows;
    if (Plan::has_unseeing_rows && tile.columns.is_empty()) {
      if (KEY_SIDE) gradients.key_side.store_zeros(rows);
      if (VALUE_SIDE) gradients.value_side.store_zeros(rows);
      continue;
    }
    key_side_rows.prefetch(maps.key_side_rows, rows);
    if (KEY_SIDE) value_side_rows.prefetch(maps.value_side_rows, rows);

    BlockCursor<Plan> block(tile.columns);
    const auto load_block = [&] {
      key_side_columns.load(maps.key_side_columns, rows.batch, block.head(rows), block.first_column());
      value_side_columns.load(maps.value_side_columns, rows.batch, block.head(rows), block.first_column());
      if (Plan::transposed) load_terms(column_terms, terms, rows.batch, block.head(rows), block.first_column());
    };
    load_block();
    key_side_rows.open(maps.key_side_rows, tile);
    if (KEY_SIDE) value_side_rows.load(maps.value_side_rows, rows.batch, rows.head, rows.first);
    NO_UNROLL while (!block.is_last()) {
      block.advance();
      load_block();
    }
  }
  key_side_rows.close();
}

class Consumer {
  using Block = Fragment<Plan::block_columns>;
  using RoundedBlock = Packed<Element, Plan::block_columns>;
  enum class Place { FIRST_OF_ALL, FIRST_OF_TILE, LATER };

 public:
  DEVICE Consumer(u32 warp, const float2* terms) : warp_(warp), terms_(terms), turn_(warp / 4), staging_(warp) {}

  DEVICE void run(Gradients gradients) {
    if (!open_tile()) return;
    step<Place::FIRST_OF_ALL>(false);
    while (true) {
      bool accumulate = false;
      NO_UNROLL for (; !block_.is_last(); accumulate = true) {
        block_.advance();
        step<Place::LATER>(accumulate);
      }
      const Rows finished = rows_;
      if (!open_tile()) {
        start_gradients(accumulate);
        finish_gradients<0>();
        store(gradients, finished);
        break;
      }
      step<Place::FIRST_OF_TILE>(accumulate);
      store(gradients, finished);
    }
    staging_.finish();
  }

 private:
  DEVICE bool open_tile() {
    const Tile tile = key_side_rows_.next_tile();
    rows_ = tile.rows;
    block_ = BlockCursor<Plan>(tile.columns);
    if constexpr (!Plan::transposed) {
      UNROLL for (int half = 0; half < 2; ++half) {
        row_terms_[half] = query_terms(terms_, rows_.batch, rows_.head, own_row(rows_, half));
      }
    }
    return !tile.columns.is_empty();
  }

  // dP starts only when the gradients have finished, and takes over the registers that they were reading.
  template <Place PLACE>
  DEVICE void step(bool accumulate) {
    constexpr bool HAS_BLOCK_BEFORE = PLACE != Place::FIRST_OF_ALL;
    const u32 first_row = warp_ / 4 * MMA_ROWS;
    Block scores, d_weights;
    turn_.take();
    if (HAS_BLOCK_BEFORE) start_gradients(accumulate);
    key_side_columns_.wait_full();
    wgmma::start<Element, Plan::KeySideRows::depth>(scores, key_side_rows_.by_rows(first_row),
                                                    key_side_columns_.by_rows());
    if (HAS_BLOCK_BEFORE) finish_gradients<1>();
    value_side_columns_.wait_full();
    if constexpr (KEY_SIDE) {
      if (PLACE != Place::LATER) value_side_rows_.wait_full();
      wgmma::start<Element, Plan::ValueSideRows::depth>(d_weights, value_side_rows_.by_rows(first_row),
                                                        value_side_columns_.by_rows());
    }
    turn_.pass();

    if (Plan::transposed) column_terms_.wait_full();
    wgmma::wait<KEY_SIDE>();
    wgmma::pin(scores);
    if (!KEY_SIDE) key_side_columns_.release(key_side_columns_.stage());
    if (block_.is_last()) key_side_rows_.release_and_advance();
    mask_scores(scores, block_, warp_);
    for_each_pair(&BlockTerms::residual, &float2::x, [&](int half, int pair, int i, float residual) {
      float& x = scores.at(half, pair, i);
      x = fast_exp2(x * Plan::scale_log2 - residual);
    });

    if constexpr (KEY_SIDE) {
      wgmma::pin(scores);
      wgmma::wait<0>();
      wgmma::pin(d_weights);
      if (!VALUE_SIDE) value_side_columns_.release(value_side_columns_.stage());
      if (block_.is_last()) value_side_rows_.release_and_advance();
      for_each_pair(&BlockTerms::d, &float2::y, [&](int half, int pair, int i, float d) {
        float& x = d_weights.at(half, pair, i);
        x = scores.at(half, pair, i) * (x - d);
      });
      d_scores_.assign(d_weights);
    }
    if (VALUE_SIDE) weights_.assign(scores);

    key_side_columns_.advance();
    value_side_columns_.advance();
    column_terms_.advance();
  }

  // Visits every element with one of its query's two terms.
  template <class Visit>
  DEVICE void for_each_pair(float (BlockTerms::*of_column)[Plan::block_columns], float float2::* of_row, Visit visit) {
    const float* columns = shared_object<BlockTerms>(column_terms_.data()).*of_column + Block::first_column();
    UNROLL for (int pair = 0; pair < Block::PAIRS; ++pair) {
      const float2 by_column = Plan::transposed ? *reinterpret_cast<const float2*>(columns + 8 * pair) : float2{};
      UNROLL for (int half = 0; half < 2; ++half) {
        visit(half, pair, 0, Plan::transposed ? by_column.x : row_terms_[half].*of_row);
        visit(half, pair, 1, Plan::transposed ? by_column.y : row_terms_[half].*of_row);
      }
    }
  }

  DEVICE void start_gradients(bool accumulate) {
    if (KEY_SIDE) wgmma::pin(key_side_), wgmma::pin(d_scores_);
    if (VALUE_SIDE) wgmma::pin(value_side_), wgmma::pin(weights_);
    wgmma::fence();
    if constexpr (KEY_SIDE)
      wgmma::multiply_packed(key_side_, d_scores_, key_side_columns_.by_columns(key_side_columns_.stage_before()),
                             accumulate);
    if constexpr (VALUE_SIDE)
      wgmma::multiply_packed(value_side_, weights_, value_side_columns_.by_columns(value_side_columns_.stage_before()),
                             accumulate);
    wgmma::commit();
  }

  template <int PENDING>
  DEVICE void finish_gradients() {
    wgmma::wait<PENDING>();
    if (KEY_SIDE) wgmma::pin(key_side_), key_side_columns_.release(key_side_columns_.stage_before());
    if (VALUE_SIDE) wgmma::pin(value_side_), value_side_columns_.release(value_side_columns_.stage_before());
    // Only now, after a turn's barrier, have all four warps certainly read their terms.
    if (Plan::transposed && PENDING > 0) column_terms_.release(column_terms_.stage_before());
  }

  DEVICE int own_row(Rows rows, int half) const { return rows.first + warp_ * WARP_ROWS + Block::row(half); }

  DEVICE void store(Gradients gradients, Rows rows) {
    const bool dead[2] = {own_row(rows, 0) >= rows.live_end, own_row(rows, 1) >= rows.live_end};
    if constexpr (KEY_SIDE) {
      gradients.key_side.store(staging_, rows, warp_, key_side_, {{Plan::scale, dead[0]}, {Plan::scale, dead[1]}});
    }
    if constexpr (VALUE_SIDE)
      gradients.value_side.store(staging_, rows, warp_, value_side_, {{1, dead[0]}, {1, dead[1]}});
  }

  u32 warp_;
  const float2* terms_;
  Turn<Plan::consumers> turn_;
  KeySideGradient::Stage staging_;
  KeySideRows key_side_rows_;
  ValueSideRows value_side_rows_;
  KeySideColumns key_side_columns_;
  ValueSideColumns value_side_columns_;
  ColumnTerms column_terms_;

  Rows rows_;
  BlockCursor<Plan> block_;
  float2 row_terms_[2];
  RoundedBlock weights_, d_scores_;
  KeySideGradient::Accumulator key_side_;
  ValueSideGradient::Accumulator value_side_;
};

extern "C" __global__ void __launch_bounds__(Plan::threads, 1)
    KERNEL_NAME(const __grid_constant__ TensorMap key_side_rows, const __grid_constant__ TensorMap value_side_rows,
                const __grid_constant__ TensorMap key_side_columns,
                const __grid_constant__ TensorMap value_side_columns, const __grid_constant__ TensorMap key_side_map,
                KeySideGradient::T* key_side, const __grid_constant__ TensorMap value_side_map,
                ValueSideGradient::T* value_side, const float2* __restrict__ terms,
                const int* __restrict__ query_lengths, const int* __restrict__ key_lengths,
                const int* __restrict__ query_offsets, int* order) {
  constexpr u32 PRODUCER_WARP = 4 * Plan::consumers;
  const u32 warp = warp_index();
  if (warp == PRODUCER_WARP && elect_one()) {
    tma::prefetch_maps(key_side_columns, value_side_columns, key_side_rows, value_side_rows, key_side_map,
                       value_side_map);
  }
  if (warp == 0 && elect_one()) {
    KeySideRows::init(Plan::consumers);
    if (KEY_SIDE) ValueSideRows::init(Plan::consumers);
    KeySideColumns::init(Plan::consumers);
    ValueSideColumns::init(Plan::consumers);
    if (Plan::transposed) ColumnTerms::init(Plan::consumers);
  }
  publish_barriers<1>();

  const Gradients gradients = {{key_side_map, key_side}, {value_side_map, value_side}};
  if (warp >= PRODUCER_WARP) {
    give_up_registers<Plan::producer_registers>();
    if (warp == PRODUCER_WARP) {
      produce({key_side_rows, value_side_rows, key_side_columns, value_side_columns}, gradients, terms,
              {order, {query_lengths, key_lengths, query_offsets}});
    }
  } else {
    claim_registers<Plan::consumer_registers>();
    Consumer(warp, terms).run(gradients);
  }
}
