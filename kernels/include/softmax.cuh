// The running softmax of a thread's two rows, over blocks of scores.
#pragma once
#include "wgmma.cuh"

// Works in base 2, so the scale, log2(e) and the shift fold into the one multiply-add before each exponential.
template <class Plan>
class OnlineSoftmax {
  using Scores = Fragment<Plan::block_columns>;

  // A row's shift follows its maximum only when that has grown by more than this. Weights then stay under 2^8, which
  // float16 holds, and most blocks leave the output unscaled.
  static constexpr float SLACK = 8;

 public:
  struct Row {
    float shift, sum;

    DEVICE bool saw_no_key() const { return shift == minus_infinity() && sum == 0; }
    DEVICE float log_sum_exp() const { return (shift + __log2f(sum)) * (1 / LOG2_E); }
  };

  // Turns scores into unnormalised weights, in place. FIRST starts new rows.
  template <bool FIRST>
  DEVICE void update(Scores& scores) {
    moved_ = false;
    UNROLL for (int half = 0; half < 2; ++half) {
      Row& row = rows_[half];
      const float top = row_maximum(scores, half) * Plan::scale_log2;
      if constexpr (FIRST) {
        row = {top, 0};
      } else {
        const bool moves = top > row.shift + SLACK;
        correction_[half] = moves ? fast_exp2(row.shift - top) : 1;
        row = {moves ? top : row.shift, row.sum * correction_[half]};
        moved_ |= moves;
      }
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      Row& row = rows_[half];
      const float shift = row.shift == minus_infinity() ? 0 : row.shift;  // Masked scores must give 0, not NaN.
      scores.for_each(half, [&](float& x, int) { row.sum += x = fast_exp2(x * Plan::scale_log2 - shift); });
    }
  }

  // Brings an output that was summed under the shifts before the last update up to date.
  template <int COLUMNS>
  DEVICE void rescale(Fragment<COLUMNS>& output) const {
    if (!__any_sync(ALL_LANES, moved_)) return;
    UNROLL for (int half = 0; half < 2; ++half) output.for_each(half, [&](float& x, int) { x *= correction_[half]; });
  }

  // Each of a row's four threads sums its own columns until the end.
  DEVICE Row total(int half) const {
    float sum = rows_[half].sum;
    sum += __shfl_xor_sync(ALL_LANES, sum, 1);
    sum += __shfl_xor_sync(ALL_LANES, sum, 2);
    return {rows_[half].shift, sum};
  }

 private:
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
