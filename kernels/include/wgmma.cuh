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
  DEVICE float2 pair_at(int half, int pair) { return {at(half, pair, 0), at(half, pair, 1)}; }
  DEVICE void set_pair(int half, int pair, float2 x) { at(half, pair, 0) = x.x, at(half, pair, 1) = x.y; }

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

// Four neighbouring lanes share each row of a Fragment.
DEVICE float sum_over_row(float x) {
  x += __shfl_xor_sync(ALL_LANES, x, 1);
  return x + __shfl_xor_sync(ALL_LANES, x, 2);
}
DEVICE bool any_in_row(bool x) { return __ballot_sync(ALL_LANES, x) >> lane_index() / 4 * 4 & 0xf; }

// A Fragment rounded to T, in the same order. With 16 bits, that is also the order of an A operand in registers.
template <class T, int COLUMNS>
struct Packed {
  static constexpr int WORDS_PER_8_COLUMNS = sizeof(T);
  u32 words[COLUMNS / 8 * WORDS_PER_8_COLUMNS];

  DEVICE void set(int half, int pair, float2 x, bool zero_instead = false) {
    if constexpr (sizeof(T) == 2) {
      const u32 word = pack<T>(x.x, x.y);
      words[2 * pair + half] = zero_instead ? 0 : word;
    } else {
      words[4 * pair + 2 * half] = zero_instead ? 0 : __float_as_uint(x.x);
      words[4 * pair + 2 * half + 1] = zero_instead ? 0 : __float_as_uint(x.y);
    }
  }
  DEVICE void assign(Fragment<COLUMNS>& from) {
    UNROLL for (int pair = 0; pair < from.PAIRS; ++pair) {
      UNROLL for (int half = 0; half < 2; ++half) set(half, pair, from.pair_at(half, pair));
    }
  }
  DEVICE u32* from_column(int column) { return words + column / 8 * WORDS_PER_8_COLUMNS; }
  DEVICE const u32* from_column(int column) const { return words + column / 8 * WORDS_PER_8_COLUMNS; }
};

// A matrix descriptor's low word is `base + offset`. The instruction's wrapper adds them: the compiler would otherwise
// work out every descriptor ahead of the loop, and run out of registers to keep them in.
struct Descriptor {
  static constexpr u32 HIGH = 8 * PANEL_ROW_BYTES / 16 | 1u << 30;  // The stride of 8 rows; the 128-byte swizzle.
  u32 base, offset;
};

// An operand in shared memory, as panels of ROWS rows. K-major: a row runs along the contraction, and further panels
// continue it. Otherwise the rows are the contraction, and further panels continue M or N.
template <bool K_MAJOR, int ROWS>
class SharedOperand {
 public:
  static constexpr int TRANSPOSED = !K_MAJOR;

  DEVICE explicit SharedOperand(u32 address) : low_(address / 16 % 0x4000 | (K_MAJOR ? 1 : PANEL_BYTES / 16) << 16) {}

  // The same operand in a later stage of a ring. Only this multiply-add then stands before each step's product.
  template <class Stages>
  DEVICE SharedOperand in_stage(u32 stage) const {
    SharedOperand moved = *this;
    moved.low_ += stage * (Stages::stage_bytes / 16);
    return moved;
  }

  // The descriptor of the slice that starts `depth` into the contraction.
  DEVICE Descriptor descriptor(int depth) const {
    const u32 offset =
        K_MAJOR ? depth / PANEL_COLUMNS * PANEL_BYTES + depth % PANEL_COLUMNS * 2 : depth * PANEL_ROW_BYTES;
    return {low_, offset / 16};
  }

 private:
  static constexpr u32 PANEL_BYTES = ROWS * PANEL_ROW_BYTES;
  u32 low_;
};

// Stands for the element type of a product of two fp8 operands, which must both be K-major. Its depths count pairs of
// bytes, so a panel is 64 deep whatever it holds.
template <class A, class B>
struct Fp8;

namespace wgmma {

// The instruction names every register of its accumulator, so each width's wrappers are generated.
template <class T, int COLUMNS>
struct Instruction;
#include "wgmma_instructions.cuh"

// Stops the compiler from moving reads or writes of registers that a product in flight owns across this point.
template <int COLUMNS>
DEVICE void pin(Fragment<COLUMNS>& fragment) {
  UNROLL for (int i = 0; i < COLUMNS / 2; ++i) asm volatile("" : "+f"(fragment.values[i])::"memory");
}
template <class T, int COLUMNS>
DEVICE void pin(Packed<T, COLUMNS>& packed) {
  UNROLL for (int i = 0; i < sizeof(packed.words) / 4; ++i) asm volatile("" : "+r"(packed.words[i])::"memory");
}

DEVICE void fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEVICE void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The assembler moves a wait up to the nearest branch, so this is one that is never taken. A second poll of a stage's
// barrier would not do: another warp may have released that stage, and a late one would then wait for the wrong phase.
DEVICE void keep_wait_below() {
  asm volatile("{.reg .pred never; setp.ne.u32 never, %0, 0; IDLE: @never nanosleep.u32 0; @never bra.uni IDLE;}"
               :
               : "r"(blockIdx.z)
               : "memory");
}

// Starts d = a b, or d += a b, over DEPTH of the contraction.
template <class T, int DEPTH, int COLUMNS, class A, class B>
DEVICE void multiply(Fragment<COLUMNS>& d, A a, B b, bool accumulate) {
  UNROLL for (int depth = 0; depth < DEPTH; depth += MMA_DEPTH) {
    Instruction<T, COLUMNS>::template issue<A::TRANSPOSED, B::TRANSPOSED>(d.values, a.descriptor(depth),
                                                                          b.descriptor(depth), accumulate || depth > 0);
  }
}

// Starts d = a b as a group of its own. The compiler is told that d's old values are dead, and may use its registers.
template <class T, int DEPTH, int COLUMNS, class A, class B>
DEVICE void start(Fragment<COLUMNS>& d, A a, B b) {
  fence();
  Instruction<T, COLUMNS>::template overwrite<A::TRANSPOSED, B::TRANSPOSED>(d.values, a.descriptor(0), b.descriptor(0),
                                                                            false);
  UNROLL for (int depth = MMA_DEPTH; depth < DEPTH; depth += MMA_DEPTH) {
    Instruction<T, COLUMNS>::template issue<A::TRANSPOSED, B::TRANSPOSED>(d.values, a.descriptor(depth),
                                                                          b.descriptor(depth), true);
  }
  commit();
}

// As `start`, in the very registers that d has now. If the assembler could see that the old values are dead, it would
// start this product before they are all read, in further registers, and spill.
template <class T, int DEPTH, int COLUMNS, class A, class B>
DEVICE void restart(Fragment<COLUMNS>& d, A a, B b) {
  const bool never = blockIdx.z > 0;
  fence();
  multiply<T, DEPTH>(d, a, b, never);
  commit();
}

// As `multiply`, with A in registers, which stay in use until the product has been waited for.
template <class T, int DEPTH, int COLUMNS, class B>
DEVICE void multiply_packed(Fragment<COLUMNS>& d, const Packed<T, DEPTH>& a, B b, bool accumulate) {
  UNROLL for (int depth = 0; depth < DEPTH; depth += MMA_DEPTH) {
    Instruction<T, COLUMNS>::template issue<B::TRANSPOSED>(d.values, a.from_column(depth), b.descriptor(depth),
                                                           accumulate || depth > 0);
  }
}

}  // namespace wgmma
