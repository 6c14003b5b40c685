// The running softmax of a thread's two rows, over blocks of scores.
#pragma once
#include "fragment.cuh"

// Works in base 2, so the scores' unit, log2(e) and the shift fold into one multiply-add before each exponential.
// A bias or ALiBi can make scores so large that rounding the folded shift would swamp their differences. The plan then
// asks for `exact_shift`, which is subtracted from them first.
template <class Plan>
struct Exponent {
  static constexpr float FACTOR = Plan::score_unit * LOG2_E;
  static constexpr float SHIFT_PER_SCORE = Plan::exact_shift ? 1 : FACTOR;
  static constexpr float LOG2_PER_SHIFT = Plan::exact_shift ? FACTOR : 1;
  static constexpr float LOG_PER_SHIFT = Plan::exact_shift ? Plan::score_unit : 1 / LOG2_E;

  static DEVICE float weight(float score, float shift) {
    return fast_exp2((score * SHIFT_PER_SCORE - shift) * LOG2_PER_SHIFT);
  }
};

// What becomes of one of a thread's two rows. Padding may hold NaN, so zeros are selected rather than multiplied in.
struct RowScale {
  float factor;
  bool is_zero;
};

template <class Plan>
class OnlineSoftmax {
  using Scores = Fragment<Plan::block_columns>;
  using Exp = Exponent<Plan>;

  // A row's shift follows its maximum only when that has grown by more than this. Weights then stay under 2^8, which
  // float16 holds, and most blocks leave the output unscaled.
  static constexpr float SLACK = 8 / Exp::LOG2_PER_SHIFT;
  // Without the maximum, a thread's sum of one block's weights is what is bounded. bfloat16 would hold more, but a
  // weight that dwarfs the rest of its row must become exactly 1, or its rounding error passes whole into the output.
  static constexpr float MOST_WEIGHT = 0x1p15f;
  using Weights = Packed<typename Plan::Element, Plan::block_columns>;

 public:
  struct alignas(8) Row {
    float shift, sum;

    DEVICE bool saw_no_key() const { return shift == minus_infinity() && sum == 0; }

    // What brings this row's sums under a shift that is at least its own.
    DEVICE float factor_to(float larger) const {
      return shift == minus_infinity() ? 0 : fast_exp2((shift - larger) * Exp::LOG2_PER_SHIFT);
    }
  };

  // What turns a row's weighted sum into its output, and the log of its denominator.
  struct Normaliser {
    float factor, residual;

    DEVICE explicit Normaliser(Row row)
        : factor(fast_reciprocal(row.sum)), residual(row.shift * Exp::LOG_PER_SHIFT + __logf(row.sum)) {}

    // The denominator also holds exp(sink).
    DEVICE void add_sink(float sink) {
      const float lead = sink - residual, lesser = __expf(-fabsf(lead));
      factor *= (lead > 0 ? lesser : 1) * fast_reciprocal(1 + lesser);
      residual = (lead > 0 ? sink : residual) + __logf(1 + lesser);
    }
  };

  // Starts rows that have seen no key.
  DEVICE void reset() { rows_[0] = rows_[1] = {minus_infinity(), 0}; }

  // Turns scores into unnormalised weights, in place. FIRST starts new rows.
  template <bool FIRST>
  DEVICE void update(Scores& scores) {
    moved_ = false;
    UNROLL for (int half = 0; half < 2; ++half) {
      Row& row = rows_[half];
      const float top = row_maximum(scores, half) * Exp::SHIFT_PER_SCORE;
      if constexpr (FIRST) {
        row = {top, 0};
      } else {
        const bool moves = top - row.shift > SLACK;
        correction_[half] = moves ? fast_exp2((row.shift - top) * Exp::LOG2_PER_SHIFT) : 1;
        row = {moves ? top : row.shift, row.sum * correction_[half]};
        moved_ |= moves;
      }
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      Row& row = rows_[half];
      const float shift = row.shift == minus_infinity() ? 0 : row.shift;  // Masked scores must give 0, not NaN.
      scores.for_each(half, [&](float& x, int) { row.sum += x = Exp::weight(x, shift); });
    }
  }

  // Brings an output that was summed under the shifts before the last update up to date.
  template <int COLUMNS>
  DEVICE void rescale(Fragment<COLUMNS>& output) const {
    if (!__any_sync(ALL_LANES, moved_)) return;
    UNROLL for (int half = 0; half < 2; ++half) output.for_each(half, [&](float& x, int) { x *= correction_[half]; });
  }

  // `update`, `rescale` and the rounding in one, on the bet that the shifts will do as they are. That saves looking for
  // the maxima. A row that loses shows it in its sum, and the block is then weighed again.
  template <int COLUMNS>
  DEVICE void speculate(Scores& scores, Weights& weights, Fragment<COLUMNS>& output) {
    float sums[2];
    weigh(scores, weights, sums);
    const auto has_lost = [&](int half) {
      return sums[half] > (rows_[half].shift == minus_infinity() ? 0 : MOST_WEIGHT);
    };
    if (__any_sync(ALL_LANES, has_lost(0) || has_lost(1))) {
      UNROLL for (int half = 0; half < 2; ++half) {
        Row& row = rows_[half];
        const bool moves = any_in_row(has_lost(half));  // The others must keep the bits that they would have alone.
        const float top = row_maximum(scores, half) * Exp::SHIFT_PER_SCORE, correction = moves ? row.factor_to(top) : 1;
        row = {moves ? top : row.shift, row.sum * correction};
        output.for_each(half, [&](float& x, int) { x *= correction; });
      }
      weigh(scores, weights, sums);
    }
    UNROLL for (int half = 0; half < 2; ++half) rows_[half].sum += sums[half];
  }

  // Each of a row's four threads sums its own columns until the end.
  DEVICE Row total(int half) const { return {rows_[half].shift, sum_over_row(rows_[half].sum)}; }

 private:
  // In a row that has no shift yet, a masked score weighs nothing and any other overflows.
  DEVICE void weigh(Scores& scores, Weights& weights, float (&sums)[2]) const {
    constexpr float LOWEST = -0x1.fffffep127f;
    UNROLL for (int pair = 0; pair < Scores::PAIRS; ++pair) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const float shift = fmaxf(rows_[half].shift, LOWEST);
        const float2 score = scores.pair_at(half, pair), x = {Exp::weight(score.x, shift), Exp::weight(score.y, shift)};
        sums[half] = pair == 0 ? x.x + x.y : sums[half] + x.x + x.y;
        weights.set(half, pair, x);
      }
    }
  }

  static DEVICE float row_maximum(Scores& scores, int half) {
    float even = scores.at(half, 0, 0), odd = scores.at(half, 0, 1);
    UNROLL for (int pair = 1; pair < Scores::PAIRS; ++pair) {
      even = fmaxf(even, scores.at(half, pair, 0));
      odd = fmaxf(odd, scores.at(half, pair, 1));
    }
    float top = fmaxf(even, odd);
    top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 1));
    return fmaxf(top, __shfl_xor_sync(ALL_LANES, top, 2));
  }

  Row rows_[2] = {};
  float correction_[2];
  bool moved_;
};
