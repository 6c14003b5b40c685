// Persistent attention for Hopper. One warp loads, and each consumer warpgroup owns 64 of a tile's queries.
//
// A consumer sees one unbroken stream of key blocks. In every step it starts this block's Q K^T and the block before's
// P V, hands the tensor cores to the next warpgroup, and takes the softmax while they work. The stream runs on across
// tiles: a tile's last P V shares a step with the next one's first Q K^T.
#include "attention_tiles.cuh"
#include "plan.cuh"
#include "ring.cuh"
#include "softmax.cuh"
#include "staging.cuh"

using Element = Plan::Element;
using Queries = Ring<Plan::Queries::Ring>;
using Keys = Ring<Plan::Keys::Ring>;
using Values = Ring<Plan::Values::Ring>;

struct Results {
  const TensorMap& map;
  Element* out;
  float* residual;

  static DEVICE i64 index(QueryRows rows, int row) {
    return (i64(rows.batch) * Plan::queries + row) * Plan::heads + rows.head;
  }
};

// Each stage of queries comes with the description of its tile. An empty tile ends the stream.
DEVICE Tile& ticket(const Queries& queries) {
  static_assert(sizeof(Tile) <= Plan::ticket_bytes);
  return shared_object<Tile>(arena(Plan::tickets) + queries.stage() * Plan::ticket_bytes);
}

template <class Layout>
DEVICE Corner4 corner(QueryRows rows, int first_row, int panel) {
  return {panel * PANEL_COLUMNS, int(u32(rows.head) / Layout::heads_served), first_row,
          int(broadcast_index(rows.batch, typename Layout::batch{}))};
}

template <class Layout>
DEVICE void load(Ring<typename Layout::Ring>& ring, const TensorMap& map, QueryRows rows, int first_row) {
  ring.wait_empty();
  if (elect_one()) {
    ring.full().arrive_expecting(Layout::Ring::stage_bytes);
    UNROLL for (int panel = 0; panel < Layout::panels; ++panel) {
      tma::load(ring.data() + panel * Layout::panel_bytes, map, corner<Layout>(rows, first_row, panel), ring.full());
    }
  }
  ring.advance();
}

// A tile that sees no key never reaches the consumers: the producer warp writes its results.
DEVICE void write_unseen(Results results, QueryRows rows) {
  constexpr int CHUNKS_PER_ROW = Plan::value_size * sizeof(Element) / sizeof(uint4);
  const int first = max(rows.first, 0), count = min(rows.first + Plan::tile_queries, Plan::queries) - first;
  NO_UNROLL for (u32 chunk = lane_index(); chunk < count * CHUNKS_PER_ROW; chunk += WARP_THREADS) {
    const i64 index = results.index(rows, first + chunk / CHUNKS_PER_ROW);
    reinterpret_cast<uint4*>(results.out)[index * CHUNKS_PER_ROW + chunk % CHUNKS_PER_ROW] = {};
    if (Plan::returns_residual && chunk % CHUNKS_PER_ROW == 0) results.residual[index] = minus_infinity();
  }
  __syncwarp();
}

DEVICE void produce(const TensorMap& q, const TensorMap& k, const TensorMap& v, Results results, TileQueue<Plan> tiles) {
  Queries queries;
  Keys keys;
  Values values;
  while (!tiles.is_empty()) {
    const Tile tile = tiles.pop();
    if (Plan::has_unseeing_rows && tile.keys.is_empty()) {
      write_unseen(results, tile.rows);
      continue;
    }
    // With one stage, the queries can be loaded only just before they are needed.
    if (Plan::Queries::Ring::stages == 1 && elect_one()) {
      UNROLL for (int panel = 0; panel < Plan::Queries::panels; ++panel) {
        tma::prefetch_to_l2(q, corner<Plan::Queries>(tile.rows, tile.rows.first, panel));
      }
    }
    int first_key = tile.keys.end - Plan::block_keys;
    load<Plan::Keys>(keys, k, tile.rows, first_key);
    queries.wait_empty();
    if (elect_one()) ticket(queries) = tile;
    load<Plan::Queries>(queries, q, tile.rows, tile.rows.first);
    // Keys run one block ahead of values, as the consumers use them.
    NO_UNROLL for (; first_key > 0; first_key -= Plan::block_keys) {
      load<Plan::Keys>(keys, k, tile.rows, first_key - Plan::block_keys);
      load<Plan::Values>(values, v, tile.rows, first_key);
    }
    load<Plan::Values>(values, v, tile.rows, first_key);
  }
  queries.wait_empty();
  if (elect_one()) {
    ticket(queries) = {};
    queries.full().arrive_expecting(0);
  }
}

class Consumer {
  using Softmax = OnlineSoftmax<Plan>;

 public:
  using Scores = Fragment<Plan::block_keys>;
  using Weights = Packed<Element, Plan::block_keys>;
  using Output = Fragment<Plan::output_columns>;

  // The tiles are the caller's own variables: the compiler would leave one object of their joint size in memory.
  DEVICE Consumer(Results results, u32 warp, Scores& scores, Weights& weights, Output& output)
      : results_(results), warp_(warp), turn_(warp / 4), staging_(warp), scores_(scores), weights_(weights), output_(output) {}

  DEVICE void run() {
    if (!open_tile()) return;
    keys_.wait_full();
    turn_.take();
    start_scores();
    turn_.pass();
    wgmma::wait<0>();
    weigh_scores<true>();
    weights_.assign(scores_);

    while (true) {
      bool accumulate = false;
      NO_UNROLL for (; first_key_ > 0; accumulate = true) {
        first_key_ -= Plan::block_keys;
        step<false>(accumulate);
        softmax_.rescale(output_);
      }
      const QueryRows finished = rows_;
      const Softmax::Row totals[2] = {softmax_.total(0), softmax_.total(1)};
      if (!open_tile()) {
        start_output(accumulate);
        finish_output();
        store(finished, totals);
        break;
      }
      step<true>(accumulate);
      store(finished, totals);
    }
    staging_.finish();
  }

 private:
  DEVICE bool open_tile() {
    queries_.wait_full();
    const Tile tile = ticket(queries_);
    rows_ = tile.rows;
    first_key_ = tile.keys.end - Plan::block_keys;
    position_ = tile.keys.diagonal + warp_ * WARP_ROWS;
    return !tile.keys.is_empty();
  }

  template <bool FIRST>
  DEVICE void step(bool accumulate) {
    keys_.wait_full();
    turn_.take();
    start_scores();
    start_output(accumulate);
    turn_.pass();
    wgmma::wait<1>();
    weigh_scores<FIRST>();
    // The assembler moves the wait for P V above the softmax, unless a branch such as this idle poll stands between.
    if (Plan::softmax_under_values) values_.wait_full();
    finish_output();  // Until here P V is reading the old weights.
    weights_.assign(scores_);
  }

  DEVICE void start_scores() {
    const SharedOperand<true, Plan::tile_queries> q(queries_.data() + warp_ / 4 * MMA_ROWS * PANEL_ROW_BYTES);
    const SharedOperand<true, Plan::block_keys> k(keys_.data());
    wgmma::fence();
    wgmma::multiply<Element, Plan::score_depth>(scores_, q, k, false);
    wgmma::commit();
  }

  template <bool FIRST>
  DEVICE void weigh_scores() {
    wgmma::pin(scores_);
    keys_.release_and_advance();
    if (first_key_ <= 0) queries_.release_and_advance();
    mask_scores<Plan>(scores_, first_key_, position_);
    softmax_.update<FIRST>(scores_);
    wgmma::pin(scores_);
  }

  DEVICE void start_output(bool accumulate) {
    const SharedOperand<false, Plan::block_keys> v(values_.data());
    values_.wait_full();
    wgmma::pin(output_);
    wgmma::pin(weights_);
    wgmma::fence();
    wgmma::multiply_packed(output_, weights_, v, accumulate);
    wgmma::commit();
  }

  DEVICE void finish_output() {
    wgmma::wait<0>();
    wgmma::pin(output_);
    values_.release_and_advance();
  }

  DEVICE void store(QueryRows rows, const Softmax::Row (&totals)[2]) {
    const int first_row = rows.first + warp_ * WARP_ROWS;
    if (u32(first_row) >= Plan::queries) return;
    Packed<Element, Plan::output_columns> result;
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = first_row + output_.row(half);
      // Padding queries may hold NaN, so their zeros are selected rather than multiplied in.
      const bool unseeing = Plan::has_unseeing_rows && (row >= rows.live_end || totals[half].saw_no_key());
      const float normaliser = fast_reciprocal(totals[half].sum);
      UNROLL for (int pair = 0; pair < output_.PAIRS; ++pair) {
        result.set(half, pair, output_.at(half, pair, 0) * normaliser, output_.at(half, pair, 1) * normaliser);
        if (unseeing) result.words[2 * pair + half] = 0;
      }
      if (Plan::returns_residual && row < Plan::queries && output_.first_column() == 0) {
        results_.residual[results_.index(rows, row)] = unseeing ? minus_infinity() : totals[half].log_sum_exp();
      }
    }
    UNROLL for (int column = 0; column < Plan::output_columns; column += PANEL_COLUMNS) {
      staging_.store(results_.map, Corner4{column, rows.head, first_row, rows.batch}, result.from_column(column),
                     min(PANEL_COLUMNS, Plan::output_columns - column));
    }
  }

  Results results_;
  u32 warp_;
  Turn<Plan::consumers> turn_;
  Staging<Element, Plan::Staging> staging_;
  Queries queries_;
  Keys keys_;
  Values values_;

  QueryRows rows_;
  int first_key_, position_;
  Softmax softmax_;
  Scores& scores_;
  Weights& weights_;
  Output& output_;
};

extern "C" __global__ void __launch_bounds__(Plan::threads, 1)
    KERNEL_NAME(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
                const __grid_constant__ TensorMap v, const __grid_constant__ TensorMap out_map, Element* out,
                float* residual, const int* __restrict__ query_lengths, const int* __restrict__ key_lengths,
                const int* __restrict__ query_offsets, int* order) {
  constexpr u32 PRODUCER_WARP = 4 * Plan::consumers;
  const u32 warp = warp_index();
  if (warp == PRODUCER_WARP && elect_one()) {
    tma::prefetch_map(k);
    tma::prefetch_map(q);
    tma::prefetch_map(v);
    tma::prefetch_map(out_map);
  }
  if (warp == 0 && elect_one()) {
    Queries::init(Plan::consumers);
    Keys::init(Plan::consumers);
    Values::init(Plan::consumers);
  }
  publish_barriers<1>();

  const Results results = {out_map, out, residual};
  if (warp >= PRODUCER_WARP) {
    give_up_registers<Plan::producer_registers>();
    if (warp == PRODUCER_WARP) produce(q, k, v, results, {order, {query_lengths, key_lengths, query_offsets}});
  } else {
    claim_registers<Plan::consumer_registers>();
    Consumer::Scores scores;
    Consumer::Weights weights;
    Consumer::Output output;
    Consumer(results, warp, scores, weights, output).run();
  }
}
