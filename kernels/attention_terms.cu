// The two terms that the backward pass needs of each query: its residual as a softmax shift, and D = dO . O -
// d_residual. They are stored as `[batch, head, query]`, so that a block of queries is contiguous.
#include "base.cuh"
#include "plan.cuh"

using Element = Plan::Element;

constexpr int CHUNKS = Plan::value_size * sizeof(Element) / sizeof(uint4);
constexpr int QUERIES_PER_CTA = Plan::threads / Plan::lanes_per_query;
constexpr u32 CTAS_PER_HEAD = (u32(Plan::queries) + QUERIES_PER_CTA - 1) / QUERIES_PER_CTA;

template <class Batch>
DEVICE i64 query_index(u32 batch, u32 query, u32 head) {
  return (i64(broadcast_index(batch, Batch{})) * Plan::queries + query) * Plan::heads + head;
}

DEVICE float dot(u32 a, u32 b) {
  const float2 x = unpack<Element>(a), y = unpack<Element>(b);
  return x.x * y.x + x.y * y.y;
}

extern "C" __global__ void __launch_bounds__(Plan::threads)
    KERNEL_NAME(const uint4* __restrict__ output, const float* __restrict__ residual,
                const uint4* __restrict__ d_output, const float* __restrict__ d_residual, float2* __restrict__ terms) {
  // Neighbouring CTAs take neighbouring heads, which lie side by side in memory.
  const u32 head = blockIdx.x % Plan::heads, batch = blockIdx.x / Plan::heads / CTAS_PER_HEAD;
  const u32 first = blockIdx.x / Plan::heads % CTAS_PER_HEAD * QUERIES_PER_CTA;
  const u32 query = min(first + threadIdx.x / Plan::lanes_per_query, u32(Plan::queries - 1));
  const u32 lane = threadIdx.x % Plan::lanes_per_query;

  const float log_total = residual[query_index<Plan::residual_batch>(batch, query, head)];
  output += query_index<Plan::output_batch>(batch, query, head) * CHUNKS;
  d_output += query_index<Plan::d_output_batch>(batch, query, head) * CHUNKS;
  float d = 0;
  UNROLL for (u32 round = 0; round < CHUNKS; round += Plan::lanes_per_query) {
    if (round + lane < CHUNKS) {
      const uint4 a = output[round + lane], b = d_output[round + lane];
      d += dot(a.x, b.x) + dot(a.y, b.y) + dot(a.z, b.z) + dot(a.w, b.w);
    }
  }
  UNROLL for (int distance = 1; distance < Plan::lanes_per_query; distance *= 2) {
    d += __shfl_xor_sync(ALL_LANES, d, distance);
  }
  if (Plan::has_d_residual) d -= d_residual[query_index<Plan::d_residual_batch>(batch, query, head)];

  // A query that saw no key gets weights of exp(-inf), and its cotangents, which may be NaN, go no further. So does one
  // whose bias has swallowed the log of its sum: its weights could be rebuilt only as many times too large.
  constexpr float UNRESOLVED = 1 << 24;
  const bool is_dropped = log_total == minus_infinity() || (Plan::has_bias && log_total < -UNRESOLVED);
  const float2 pair = is_dropped ? float2{-minus_infinity(), 0} : float2{log_total * Plan::shift_per_log, d};
  if (lane == 0) terms[(i64(batch) * Plan::heads + head) * Plan::queries + query] = pair;
}
