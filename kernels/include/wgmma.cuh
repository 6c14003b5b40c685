// Hopper's asynchronous warpgroup products, on operands that lie in swizzled panels.
#pragma once
#include "tma.cuh"

constexpr int MMA_ROWS = 64;   // A warpgroup's share of a product,
constexpr int WARP_ROWS = 16;  // and each warp's share of that.
constexpr int MMA_DEPTH = 16;

// A thread's part of a 64 x COLUMNS float32 tile. It holds two rows, eight apart, and in each of them one pair of
// neighbours out of every eight columns. Index it with constants only, or it leaves the registers.
template <int COLUMNS>
struct Fragment {
  static constexpr int PAIRS = COLUMNS / 8;
  float values[COLUMNS / 2];

  DEVICE float& at(int half, int pair, int neighbour) { return values[4 * pair + 2 * half + neighbour]; }

  // Within the warp's 16 rows.
  static DEVICE u32 row(int half) { return lane_index() / 4 + 8 * half; }
  static DEVICE u32 first_column() { return lane_index() % 4 * 2; }

  template <class Visit>
  DEVICE void for_each(int half, Visit visit) {
    UNROLL for (int pair = 0; pair < PAIRS; ++pair) {
      visit(at(half, pair, 0), 8 * pair);
      visit(at(half, pair, 1), 8 * pair + 1);
    }
  }
};

// A Fragment rounded to T, in the same order. With 16 bits, that is also the order of an A operand in registers.
template <class T, int COLUMNS>
struct Packed {
  static constexpr int WORDS_PER_8_COLUMNS = sizeof(T);
  u32 words[COLUMNS / 8 * WORDS_PER_8_COLUMNS];

  DEVICE void set(int half, int pair, float low, float high) {
    if constexpr (sizeof(T) == 2) {
      words[2 * pair + half] = pack<T>(low, high);
    } else {
      words[4 * pair + 2 * half] = __float_as_uint(low);
      words[4 * pair + 2 * half + 1] = __float_as_uint(high);
    }
  }
  DEVICE void assign(Fragment<COLUMNS>& from) {
    UNROLL for (int pair = 0; pair < from.PAIRS; ++pair) {
      UNROLL for (int half = 0; half < 2; ++half) set(half, pair, from.at(half, pair, 0), from.at(half, pair, 1));
    }
  }
  DEVICE u32* from_column(int column) { return words + column / 8 * WORDS_PER_8_COLUMNS; }
  DEVICE const u32* from_column(int column) const { return words + column / 8 * WORDS_PER_8_COLUMNS; }
};

// An operand in shared memory, as panels of ROWS rows. K-major: a row runs along the contraction, and further panels
// continue it. Otherwise the rows are the contraction, and further panels continue M or N.
template <bool K_MAJOR, int ROWS>
class SharedOperand {
 public:
  static constexpr int TRANSPOSED = !K_MAJOR;
  static constexpr u32 DESCRIPTOR_HIGH = 8 * PANEL_ROW_BYTES / 16 | 1u << 30;  // 8-row stride; 128-byte swizzle.

  DEVICE explicit SharedOperand(u32 address) : low_(address / 16 % 0x4000 | (K_MAJOR ? 1 : PANEL_BYTES / 16) << 16) {}

  // The descriptor of the slice that starts `depth` into the contraction.
  DEVICE u64 descriptor(int depth) const {
    const u32 offset = K_MAJOR ? depth / PANEL_COLUMNS * PANEL_BYTES + depth % PANEL_COLUMNS * 2 : depth * PANEL_ROW_BYTES;
    return u64(DESCRIPTOR_HIGH) << 32 | low_ + offset / 16;
  }

 private:
  static constexpr u32 PANEL_BYTES = ROWS * PANEL_ROW_BYTES;
  u32 low_;
};

namespace wgmma {

// The instruction names every register of its accumulator, so each width's wrappers are generated.
template <class T, int COLUMNS>
struct Instruction;
#include "wgmma_instructions.cuh"

// Stops the compiler from moving reads or writes of registers that a product in flight owns across this point.
template <int COLUMNS>
DEVICE void pin(Fragment<COLUMNS>& fragment) {
  UNROLL for (float& value : fragment.values) asm volatile("" : "+f"(value)::"memory");
}
template <class T, int COLUMNS>
DEVICE void pin(Packed<T, COLUMNS>& packed) {
  UNROLL for (u32& word : packed.words) asm volatile("" : "+r"(word)::"memory");
}

DEVICE void fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEVICE void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Starts d = a b, or d += a b, over DEPTH of the contraction.
template <class T, int DEPTH, int COLUMNS, class A, class B>
DEVICE void multiply(Fragment<COLUMNS>& d, A a, B b, bool accumulate) {
  UNROLL for (int depth = 0; depth < DEPTH; depth += MMA_DEPTH) {
    Instruction<T, COLUMNS>::template issue<A::TRANSPOSED, B::TRANSPOSED>(d.values, a.descriptor(depth),
                                                                          b.descriptor(depth), accumulate || depth > 0);
  }
}

// The same with A in registers, which stay in use until the product has been waited for.
template <class T, int DEPTH, int COLUMNS, class B>
DEVICE void multiply_packed(Fragment<COLUMNS>& d, const Packed<T, DEPTH>& a, B b, bool accumulate) {
  UNROLL for (int depth = 0; depth < DEPTH; depth += MMA_DEPTH) {
    Instruction<T, COLUMNS>::template issue<B::TRANSPOSED>(d.values, a.from_column(depth), b.descriptor(depth),
                                                           accumulate || depth > 0);
  }
}

}  // namespace wgmma
