// Copies between global and shared memory by the tensor memory accelerator. One thread issues each.
#pragma once
#include "sync.cuh"

// Tiles lie in shared memory as panels: rows of 128 bytes under the 128-byte swizzle.
constexpr int PANEL_ROW_BYTES = 128;
constexpr int PANEL_COLUMNS = 64;  // Of a 16-bit type.

DEVICE u32 swizzled(u32 row, u32 byte) { return row * PANEL_ROW_BYTES + (byte ^ row % 8 * 16); }

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// A box's corner, innermost axis first. A load may start below zero, and reads zeros there.
struct Corner3 {
  int x, y, z;
};
struct Corner4 {
  int x, y, z, w;
};

// On Blackwell, a barrier in either CTA of a pair, by its address in the cluster.
struct PairBarrier {
  u32 address;
};

namespace tma {

template <class... More>
DEVICE void prefetch_maps(const TensorMap& map, const More&... more) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
  if constexpr (sizeof...(more) > 0) prefetch_maps(more...);
}

// With CTAS > 1 the box lands at the same address, and credits the same barrier, in every CTA of the cluster.
template <int CTAS = 1>
DEVICE void load(u32 to, const TensorMap& map, Corner3 at, Barrier done) {
  if constexpr (CTAS == 1) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];"
        :
        : "r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(done.address)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;"
        :
        : "r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(done.address), "h"(u16((1 << CTAS) - 1))
        : "memory");
  }
}

// The box lands in this CTA, whichever of the pair it reports to.
template <int CTAS = 1>
DEVICE void load(u32 to, const TensorMap& map, Corner3 at, PairBarrier done) {
  static_assert(CTAS == 1);
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.cta_group::2"
      " [%0], [%1, {%2, %3, %4}], [%5];"
      :
      : "r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(done.address)
      : "memory");
}

// For bytes that nothing will read again: the L2 gives them up first, and keeps what the next kernel needs.
DEVICE void load_once(u32 to, const TensorMap& map, Corner3 at, Barrier done) {
  asm volatile(
      "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
      " cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], policy;}"
      :
      : "r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(done.address)
      : "memory");
}

template <int CTAS = 1>
DEVICE void load(u32 to, const TensorMap& map, Corner4 at, Barrier done) {
  if constexpr (CTAS == 1) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6];"
        :
        : "r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(done.address)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;"
        :
        : "r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(done.address), "h"(u16((1 << CTAS) - 1))
        : "memory");
  }
}

DEVICE void load_once(u32 to, const TensorMap& map, Corner4 at, Barrier done) {
  asm volatile(
      "{.reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0;"
      " cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], policy;}"
      :
      : "r"(to), "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(done.address)
      : "memory");
}

DEVICE void prefetch_to_l2(const TensorMap& map, Corner3 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];"
               :
               : "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z)
               : "memory");
}

DEVICE void prefetch_to_l2(const TensorMap& map, Corner4 at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];"
               :
               : "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w)
               : "memory");
}

DEVICE void store(const TensorMap& map, Corner3 at, u32 from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];"
               :
               : "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(from)
               : "memory");
}

DEVICE void store(const TensorMap& map, Corner4 at, u32 from) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
               :
               : "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(from)
               : "memory");
}

DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns once all but this thread's last PENDING groups of stores have read their shared memory.
template <int PENDING>
DEVICE void wait_stores_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Orders this thread's ordinary accesses to shared memory before later copies and products that touch the same bytes.
DEVICE void fence_shared_accesses() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

}  // namespace tma
