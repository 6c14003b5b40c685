// Persistent attention for Hopper. One warp loads, and each consumer warpgroup owns 64 of a tile's queries.
//
// A consumer sees one unbroken stream of key blocks. In every step it starts this block's Q K^T and the block before's
// P V, hands the tensor cores to the next warpgroup, and takes the softmax while they work. The stream runs on across
// tiles: a tile's last P V shares a step with the next one's first Q K^T.
#include "attention_io.cuh"
#include "attention_masks.cuh"
#include "attention_modifiers.cuh"
#include "plan.cuh"
#include "softmax.cuh"

using Element = Plan::Element;
using Queries = TileOperand<Plan, Plan::Queries>;
using Keys = Operand<Plan::Keys>;
using Values = Operand<Plan::Values>;
using Output = Result<Plan, Plan::Output>;

struct Results {
  Output output;
  float* residual;
  const float* sinks;

  DEVICE float sink(Rows rows) const {
    return Plan::Sinks::present ? __ldg(sinks + head_index<Plan::Sinks>(rows.batch, rows.head)) : minus_infinity();
  }
};

DEVICE void store_unseen(Results results, Rows rows) {
  if constexpr (Plan::returns_residual) {
    const int end = min(rows.first + Plan::tile_rows, stored_end<Plan>(rows));
    NO_UNROLL for (int row = max(rows.first, 0) + lane_index(); row < end; row += WARP_THREADS) {
      results.residual[row_index<Plan>(rows, row)] = results.sink(rows);
    }
  }
  results.output.store_zeros(rows);
}

DEVICE void produce(const TensorMap& q, Source k, Source v, const ScoreArrays& arrays, Results results, int* order) {
  Queries queries;
  Keys keys;
  Values values;
  BiasRing<Plan> bias;
  Scrubber<Plan> scrubber;
  for (TileQueue<Plan> tiles(order, arrays); !tiles.is_empty();) {
    const Tile tile = tiles.pop();
    const Rows rows = tile.rows;
    if (Plan::has_unseeing_rows && tile.columns.is_empty()) {
      tiles.claim_next();
      store_unseen(results, rows);
      continue;
    }
    BlockCursor<Plan> block(tile, arrays.summary);
    const auto origin = [&] { return BlockOrigin{rows.batch, rows.head, block.first_column(), tile.columns.live_end}; };
    queries.prefetch(q, origin_of(rows));
    keys.load(k, origin());
    queries.open(q, tile);
    bias.load(arrays.bias, rows, block);
    // Keys run one block ahead of values, as the consumers use them.
    NO_UNROLL for (bool is_last = false; !is_last;) {
      const BlockOrigin of_values = origin();
      is_last = block.is_last();
      if (is_last) {
        tiles.claim_next();
      } else {
        block.advance();
        keys.load(k, origin());
        bias.load(arrays.bias, rows, block);
      }
      values.load_block(v, of_values, scrubber);
    }
  }
  queries.close();
}

class Consumer {
  using Softmax = OnlineSoftmax<Plan>;
  template <bool FIRST>
  static constexpr bool SPECULATES = Plan::speculates && !FIRST;  // A tile's first block sets the shifts.

 public:
  DEVICE Consumer(u32 warp, const ScoreArrays& arrays)
      : warp_(warp), arrays_(arrays), turn_(warp / 4), staging_(warp) {}

  DEVICE void run(Results results) {
    if (!open_tile()) return;
    keys_.wait_loaded(true);
    turn_.take();
    start_scores();
    turn_.pass();
    weigh_scores<true, 0>();
    weights_.assign(scores_);

    while (true) {
      bool accumulate = false;
      NO_UNROLL for (; !block_.is_last(); accumulate = true) {
        block_.advance();
        step<false>(accumulate);
      }
      const Rows finished = rows_;
      const Softmax::Row totals[2] = {softmax_.total(0), softmax_.total(1)};
      if (!open_tile()) {
        start_sums(accumulate);
        finish_sums();
        store(results, finished, totals);
        break;
      }
      step<true>(accumulate);
      store(results, finished, totals);
    }
    staging_.finish();
  }

 private:
  DEVICE bool open_tile() {
    const Tile tile = queries_.next_tile();
    rows_ = tile.rows;
    if (tile.columns.is_empty()) return false;
    block_ = BlockCursor<Plan>(tile, arrays_.summary);
    return true;
  }

  template <bool FIRST>
  DEVICE void step(bool accumulate) {
    keys_.wait_loaded(FIRST);
    turn_.take();
    start_scores();
    start_sums(accumulate);
    turn_.pass();
    weigh_scores<FIRST, 1>();
    if (Plan::softmax_under_values) wgmma::keep_wait_below();
    finish_sums();  // Until here P V is reading the old weights.
    if constexpr (SPECULATES<FIRST>) {
      softmax_.speculate(scores_, weights_, sums_);
    } else {
      weights_.assign(scores_);
      if (!FIRST) softmax_.rescale(sums_);
    }
  }

  DEVICE void start_scores() {
    wgmma::start<Element, Plan::Keys::depth>(scores_, queries_.by_rows(warp_ / 4 * MMA_ROWS), keys_.by_rows());
  }

  // PENDING products were started after the scores'.
  template <bool FIRST, int PENDING>
  DEVICE void weigh_scores() {
    const ScorePatch<Plan> at = {rows_, block_, int(warp_)};
    const Addends<Plan> addends(at, arrays_, bias_);
    const Dropout<Plan> dropout(at, arrays_);
    bias_.open();
    wgmma::wait<PENDING>();
    wgmma::pin(scores_);
    keys_.release_and_advance();
    if (block_.is_last()) queries_.release_and_advance();

    SoftCap<Plan>::apply(scores_);
    addends.apply(scores_);
    bias_.close();
    masks::apply(scores_, at, arrays_);
    if constexpr (!SPECULATES<FIRST>) {
      softmax_.update<FIRST>(scores_);
      dropout.apply(scores_);
    }
    wgmma::pin(scores_);
  }

  DEVICE void start_sums(bool accumulate) {
    values_.wait_loaded(!accumulate);
    wgmma::pin(sums_);
    wgmma::pin(weights_);
    wgmma::fence();
    wgmma::multiply_packed(sums_, weights_, values_.by_columns(values_.stage()), accumulate);
    wgmma::commit();
  }

  DEVICE void finish_sums() {
    wgmma::wait<0>();
    wgmma::pin(sums_);
    values_.release_and_advance();
  }

  DEVICE void store(Results results, Rows rows, const Softmax::Row (&totals)[2]) {
    const float sink = results.sink(rows);
    RowScale scales[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = rows.first + warp_ * WARP_ROWS + sums_.row(half);
      const bool unseeing = Plan::has_unseeing_rows && (row >= rows.live_end || totals[half].saw_no_key());
      Softmax::Normaliser normaliser(totals[half]);
      if (Plan::Sinks::present) normaliser.add_sink(sink);
      scales[half] = {normaliser.factor * Plan::Dropout::gain, unseeing};
      if (Plan::returns_residual && u32(row) < stored_end<Plan>(rows) && sums_.first_column() == 0) {
        results.residual[row_index<Plan>(rows, row)] = unseeing ? sink : normaliser.residual;
      }
    }
    __syncwarp();
    results.output.store(staging_, rows, warp_, sums_, scales);
  }

  u32 warp_;
  const ScoreArrays& arrays_;
  Turn<Plan::consumers> turn_;
  Output::Stage staging_;
  Queries queries_;
  Keys keys_;
  Values values_;
  BiasRing<Plan> bias_;

  Rows rows_;
  BlockCursor<Plan> block_;
  Softmax softmax_;
  Fragment<Plan::block_columns> scores_;
  Packed<Element, Plan::block_columns> weights_;
  Output::Accumulator sums_;
};

extern "C" __global__ void __launch_bounds__(Plan::threads, 1)
    KERNEL_NAME(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
                const __grid_constant__ TensorMap v, const __grid_constant__ TensorMap out_map, Element* out,
                float* residual, const float* sinks, int* order, PAGE_PARAMETERS, SCORE_PARAMETERS) {
  constexpr u32 PRODUCER_WARP = 4 * Plan::consumers;
  const u32 warp = warp_index();
  if (warp == PRODUCER_WARP && elect_one()) tma::prefetch_maps(k, q, v, out_map);
  if (warp == 0 && elect_one()) {
    Queries::init(Plan::consumers);
    Keys::init(Plan::consumers);
    Values::init(Plan::consumers);
    BiasRing<Plan>::init(PRODUCER_WARP);
    Scrubber<Plan>::init();
  }
  publish_barriers<1>();

  const ScoreArrays arrays = SCORE_ARRAYS;
  const Results results = {{out_map, out}, residual, sinks};
  if (warp >= PRODUCER_WARP) {
    give_up_registers<Plan::producer_registers>();
    if (warp == PRODUCER_WARP) {
      produce(q, {k, key_pool, key_table}, {v, value_pool, value_table}, arrays, results, order);
    }
  } else {
    claim_registers<Plan::consumer_registers>();
    Consumer(warp, arrays).run(results);
  }
}
