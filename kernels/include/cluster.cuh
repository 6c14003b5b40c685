// Barriers that the CTAs of a cluster signal to one another.
#pragma once
#include "sync.cuh"

namespace cluster {

// The same place as `address`, in the shared memory of CTA `rank`.
DEVICE u32 twin(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Arrivals and waits are relaxed, since a release to the cluster would wait for all of the thread's stores to global
// memory. Each caller adds the fence for what it hands over.
DEVICE void arrive_if(Barrier barrier, u32 rank, bool condition) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%0];}"
               :
               : "r"(twin(barrier.address, rank)), "r"(int(condition))
               : "memory");
}

DEVICE void arrive_expecting(Barrier barrier, u32 rank, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.relaxed.cluster.shared::cluster.b64 _, [%0], %1;"
               :
               : "r"(twin(barrier.address, rank)), "r"(bytes)
               : "memory");
}

DEVICE void wait(Barrier barrier, u32 parity) {
  asm volatile(
      "{.reg .pred done; POLL: mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 done, [%0], %1;"
      " @!done bra POLL;}"
      :
      : "r"(barrier.address), "r"(parity)
      : "memory");
}

// These two order accesses to shared memory alone.
DEVICE void release_shared() { asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory"); }
DEVICE void acquire_shared() { asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory"); }

// Waits for every thread of every CTA.
DEVICE void meet() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

}  // namespace cluster
