// How the two terms of each query, which attention_terms.cu has made, reach a sweep of the backward pass.
#pragma once
#include "ring.cuh"
#include "softmax.cuh"
#include "wgmma.cuh"

// A query's softmax shift and its D. Queries that are not live get weights of exp(-inf).
template <class Plan>
DEVICE float2 query_terms(const float2* terms, int batch, int head, int query, int live_end) {
  const float2* of_head = terms + (i64(batch) * Plan::heads + head) * Plan::queries;
  const float2 loaded = __ldg(of_head + min(u32(query), u32(Plan::queries - 1)));
  return u32(query) < u32(live_end) ? loaded : float2{-minus_infinity(), 0};
}

enum Term { SHIFT, D, TERMS };

// A block's terms, for threads to read and subtract.
template <class Plan>
struct TermValues {
  float values[TERMS][Plan::block_columns];

  DEVICE void set(u32 column, float2 terms) { values[SHIFT][column] = terms.x, values[D][column] = terms.y; }
  DEVICE void publish() {}
};

// The same as operands, for the tensor cores to subtract: one more slice of depth, whose A is all ones and whose B has
// each term in exact pieces. With narrow heads that takes less time than every thread's loads would.
template <class Plan>
struct TermOperands {
  static constexpr u32 TWO_ONES = 0x3f803f80;
  uint4 pieces[TERMS][Plan::block_columns];
  u32 ones[WARP_THREADS];

  // Halved, since an `unswizzled` row is read twice.
  DEVICE void set(u32 column, float2 terms) {
    pieces[SHIFT][column] = in_pieces(terms.x * (-0.5f / Exponent<Plan>::SHIFT_PER_SCORE));
    pieces[D][column] = in_pieces(terms.y * -0.5f);
  }
  DEVICE void publish() {
    ones[lane_index()] = TWO_ONES;
    tma::fence_shared_accesses();
  }

  // Joins the group of products that is making `sums`. bfloat16 has float32's range, whatever their type is.
  static DEVICE void subtract(Fragment<Plan::block_columns>& sums, u32 stage, Term term) {
    wgmma::Instruction<bfloat16, Plan::block_columns>::template issue<0, 0>(
        sums.values, Descriptor::unswizzled(stage, sizeof(pieces), 0),
        Descriptor::unswizzled(stage, term * sizeof(pieces[0]), sizeof(uint4)), true);
  }

 private:
  // Three bfloat16 values that add up to x, and five zeros.
  static DEVICE uint4 in_pieces(float x) {
    const auto rest = [](float y) { return y - __uint_as_float(__float_as_uint(y) & 0xffff0000); };
    const float middle = fabsf(x) < -minus_infinity() ? rest(x) : 0;
    return {__byte_perm(__float_as_uint(x), __float_as_uint(middle), 0x7632), __float_as_uint(rest(middle)) >> 16, 0,
            0};
  }
};

// Where queries are the columns, the producer warp passes their terms through a ring.
template <class Plan>
class ColumnTermsRing : public Ring<typename Plan::ColumnTerms> {
  using Stage = Either<Plan::terms_in_products, TermOperands<Plan>, TermValues<Plan>>;
  using Block = Fragment<Plan::block_columns>;
  static_assert(sizeof(Stage) == Plan::ColumnTerms::stage_bytes);

 public:
  DEVICE void load(const float2* terms, int batch, int head, int first, int live_end) {
    constexpr int ROUNDS = (Plan::block_columns + WARP_THREADS - 1) / WARP_THREADS;
    float2 loaded[ROUNDS];
    UNROLL for (int round = 0; round < ROUNDS; ++round) {
      loaded[round] = query_terms<Plan>(terms, batch, head, first + round * WARP_THREADS + lane_index(), live_end);
    }
    this->wait_empty();
    Stage& stage = shared_object<Stage>(this->data());
    UNROLL for (int round = 0; round < ROUNDS; ++round) {
      const u32 column = round * WARP_THREADS + lane_index();
      if (column < Plan::block_columns) stage.set(column, loaded[round]);
    }
    stage.publish();
    __syncwarp();
    this->full().arrive_if(lane_index() == 0);
    this->advance();
  }

  // Of one of this thread's pairs of columns.
  DEVICE float2 pair(Term term, int pair) const {
    const auto& own = shared_object<TermValues<Plan>>(this->data() + Block::first_column() * sizeof(float));
    return reinterpret_cast<const float2&>(own.values[term][8 * pair]);
  }

  DEVICE void subtract(Block& sums, Term term) const {
    if constexpr (Plan::terms_in_products) Stage::subtract(sums, this->data(), term);
  }
};
