// The activations that an epilogue can fuse. A plan names one as a type.
#pragma once
#include "base.cuh"

namespace activation {

struct identity {
  static DEVICE float of(float x) { return x; }
};

struct relu {
  static DEVICE float of(float x) {
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));  // Plain max would turn NaN into 0.
    return x;
  }
};

struct silu {
  static DEVICE float of(float x) { return x * fast_reciprocal(1 + fast_exp2(-LOG2_E * x)); }
};

// (1 + tanh u) / 2 is sigmoid(2 u), which keeps its relative accuracy in the negative tail where tanh.approx does not.
struct gelu {
  static DEVICE float of(float x) {
    constexpr float LINEAR = -2 * 0.7978845608028654f * LOG2_E, CUBIC = 0.044715f * LINEAR;
    return x * fast_reciprocal(1 + fast_exp2(x * (LINEAR + CUBIC * x * x)));
  }
};

struct gelu_exact {
  static DEVICE float of(float x) { return 0.5f * x * (1 + erff(x * 0.7071067811865476f)); }
};

}  // namespace activation
