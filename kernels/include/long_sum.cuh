// Keeps long sums accurate. Tensor cores truncate what they add to an accumulator, so a sum of 2^20 terms comes out
// nearly 1% too small. A long sum is therefore moved out in parts, which the L2 adds up with proper rounding.
//
// Groups of columns take turns to move. All at once, their stores would hold up the loads of the next blocks.
#pragma once
#include "fragment.cuh"

// One tile's sums. Each consumer thread has cells of its own, so nothing needs a barrier and the order is fixed.
template <class Plan>
class LongSum {
  using Layout = typename Plan::LongSum;

 public:
  DEVICE explicit LongSum(float4* scratch) : scratch_(scratch) {}

  // Once for each block that has been added to the accumulators. True if it is time for `move_out`.
  DEVICE bool count_block() { return Layout::present && ++blocks_ % Layout::blocks_per_turn == 0; }
  DEVICE bool has_parts() const { return Layout::present && turns() > 0; }

  template <int COLUMNS>
  DEVICE void move_out(Fragment<COLUMNS>& sums, int first_cell = 0) const {
    const u32 turn = turns() - 1;
    UNROLL for (int group = 0; group < Layout::groups; ++group) {
      if (turn % Layout::groups != group) continue;
      UNROLL for (int pair = 0; pair < sums.PAIRS; ++pair) {
        if (pair % Layout::groups != group) continue;
        float* x = sums.values + 4 * pair;
        asm volatile(
            "{.reg .pred first; setp.ne.b32 first, %5, 0; @first st.global.cg.v4.f32 [%0], {%1, %2, %3, %4};"
            " @!first red.global.add.v4.f32 [%0], {%1, %2, %3, %4};}"
            :
            : "l"(cell(first_cell + pair)), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "r"(int(turn < Layout::groups))
            : "memory");
        x[0] = x[1] = x[2] = x[3] = 0;
      }
    }
  }

  // Adds what has been moved out, times a factor for each of the thread's two rows.
  template <int COLUMNS>
  DEVICE void add_to(Fragment<COLUMNS>& sums, int first_cell = 0, float2 factors = {1, 1}) const {
    UNROLL for (int pair = 0; pair < sums.PAIRS; ++pair) {
      const float4 stored = pair % Layout::groups < turns() ? __ldcg(cell(first_cell + pair)) : float4{};
      float* x = sums.values + 4 * pair;
      x[0] = fmaf(stored.x, factors.x, x[0]), x[1] = fmaf(stored.y, factors.x, x[1]);
      x[2] = fmaf(stored.z, factors.y, x[2]), x[3] = fmaf(stored.w, factors.y, x[3]);
    }
  }

 protected:
  DEVICE u32 turns() const { return blocks_ / Layout::blocks_per_turn; }

  // Multiplies what the turns before this one moved out.
  DEVICE void rescale(float2 factors) const {
    NO_UNROLL for (int index = 0; index < Layout::cells; ++index) {
      if (index % Layout::groups + 1 >= turns()) continue;
      const float4 x = __ldcg(cell(index));
      __stcg(cell(index), {x.x * factors.x, x.y * factors.x, x.z * factors.y, x.w * factors.y});
    }
  }

 private:
  DEVICE float4* cell(int index) const {
    return scratch_ + i64(blockIdx.x) * Layout::cells * Layout::threads + threadIdx.x + index * Layout::threads;
  }

  float4* scratch_;
  u32 blocks_ = 0;
};
