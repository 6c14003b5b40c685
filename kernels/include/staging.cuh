// The way out for results: from a warp's registers, through shared memory, to global memory.
#pragma once
#include "wgmma.cuh"

// A warp's own slots, each a panel of its 16 rows. Warps never wait for one another here.
template <class T, class Layout>
class Staging {
 public:
  static constexpr int COLUMNS = PANEL_ROW_BYTES / sizeof(T);

  DEVICE explicit Staging(u32 warp) : slots_(arena(Layout::data) + warp * Layout::slots * Layout::slot_bytes) {}

  // Stores up to a panel's worth of `words`. The map clips what lies past the array's edges.
  template <class Corner>
  DEVICE void store(const TensorMap& map, Corner at, const u32* words, int columns = COLUMNS) {
    if (elect_one()) tma::wait_stores_read<Layout::slots - 1>();
    const u32 slot = fill_next_slot(words, columns);
    tma::fence_shared_writes();
    __syncwarp();
    if (elect_one()) {
      tma::store(map, at, slot);
      tma::commit_stores();
    }
    __syncwarp();  // Or the compiler takes the caller's whole loop for divergent, and gives up its uniform registers.
  }

  // For rows that TMA cannot address. Lanes take neighbouring elements, so the stores still coalesce.
  DEVICE void store_unaligned(T* corner, i64 row_stride, u32 live_rows, u32 live_columns, const u32* words) {
    const u32 slot = fill_next_slot(words, COLUMNS);
    __syncwarp();
    UNROLL for (u32 row = 0; row < WARP_ROWS; ++row) {
      UNROLL for (u32 first = 0; first < COLUMNS; first += WARP_THREADS) {
        const u32 column = first + lane_index();
        const T value = shared_object<T>(slot + swizzled(row, column * sizeof(T)));
        if (row < live_rows && column < live_columns) corner[row * row_stride + column] = value;
      }
    }
  }

  // Shared memory must outlive the stores that read it.
  DEVICE void finish() {
    if (elect_one()) tma::wait_stores_read<0>();
  }

 private:
  DEVICE u32 fill_next_slot(const u32* words, int columns) {
    const u32 slot = slots_ + next_ * Layout::slot_bytes, lane = lane_index();
    next_ = (next_ + 1) % Layout::slots;
    __syncwarp();
    UNROLL for (int byte = 0; byte < PANEL_ROW_BYTES; byte += 32, words += 4) {
      if (byte >= columns * int(sizeof(T))) continue;  // A constant trip count is what keeps `words` in registers.
      if constexpr (sizeof(T) == 2) {
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                     :
                     : "r"(slot + swizzled(lane % 16, byte + lane / 16 * 16)), "r"(words[0]), "r"(words[1]),
                       "r"(words[2]), "r"(words[3])
                     : "memory");
      } else {
        UNROLL for (int half = 0; half < 2; ++half) {
          const u32 address = slot + swizzled(lane / 4 + 8 * half, byte + lane % 4 * 8);
          shared_object<uint2>(address) = {words[2 * half], words[2 * half + 1]};
        }
      }
    }
    return slot;
  }

  u32 slots_, next_ = 0;
};
