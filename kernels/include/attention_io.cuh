// How the attention kernels load tiles of `[batch, position, head, size]` arrays, and store them.
#pragma once
#include "attention_tiles.cuh"
#include "ring.cuh"
#include "staging.cuh"

// Lets the producer warp wait for a block itself, and zero the rows that are padding: 0 x NaN would be NaN.
template <class Plan>
class Scrubber {
 public:
  static DEVICE Barrier arrived() { return {arena(Plan::scrub_barrier)}; }
  static DEVICE void init() {
    if (Plan::scrubs_padding) arrived().init(1);
  }
  DEVICE void wait() {
    arrived().wait(phase_);
    phase_ ^= 1;
  }
  static DEVICE void zero(u32 panel, u32 first_row, u32 end_row) {
    constexpr u32 CHUNK = sizeof(uint4);
    NO_UNROLL for (u32 byte = first_row * PANEL_ROW_BYTES + lane_index() * CHUNK; byte < end_row * PANEL_ROW_BYTES;
                   byte += WARP_THREADS * CHUNK) {
      shared_object<uint4>(panel + byte) = {};
    }
  }

 private:
  u32 phase_ = 0;
};

// One input array, and a role's position in the ring that it is loaded through.
template <class Layout>
class Operand : public Ring<typename Layout::Ring> {
 public:
  // Called by the whole producer warp. `head` counts query heads or key heads, as the tile or block does.
  DEVICE void load(const TensorMap& map, int batch, int head, int first) {
    this->wait_empty();
    start_copy(map, batch, head, first, this->full());
    this->advance();
  }

  // The same for a block of columns. On the grid it may reach into the padding, which is zeroed before it is handed on.
  template <class Plan>
  DEVICE void load_block(const TensorMap& map, int batch, int head, int first, int live_end, Scrubber<Plan>& scrubber) {
    if (!Plan::scrubs_padding || first + Layout::rows <= live_end) return load(map, batch, head, first);
    this->wait_empty();
    start_copy(map, batch, head, first, scrubber.arrived());
    scrubber.wait();
    UNROLL for (int panel = 0; panel < Layout::panels; ++panel) {
      scrubber.zero(this->data() + panel * Layout::panel_bytes, live_end - first, Layout::rows);
    }
    tma::fence_shared_accesses();
    __syncwarp();
    this->full().arrive_if(lane_index() == 0);
    this->advance();
  }

  // With one stage, a tile can be loaded only just before it is needed, which leaves no time for DRAM.
  static DEVICE void prefetch(const TensorMap& map, Rows rows) {
    if (Layout::Ring::stages == 1 && elect_one()) {
      UNROLL for (int panel = 0; panel < Layout::panels; ++panel) {
        tma::prefetch_to_l2(map, corner(rows.batch, rows.head, rows.first, panel));
      }
    }
  }

  // For a product over the head size, from row `first` on.
  DEVICE SharedOperand<true, Layout::rows> by_rows(u32 first = 0) const {
    return SharedOperand<true, Layout::rows>(this->data() + first * PANEL_ROW_BYTES);
  }
  // For a product over the rows.
  DEVICE SharedOperand<false, Layout::rows> by_columns(u32 stage) const {
    return SharedOperand<false, Layout::rows>(this->data(stage));
  }

 private:
  DEVICE void start_copy(const TensorMap& map, int batch, int head, int first, Barrier done) const {
    if (elect_one()) {
      done.arrive_expecting(Layout::Ring::stage_bytes);
      UNROLL for (int panel = 0; panel < Layout::panels; ++panel) {
        tma::load(this->data() + panel * Layout::panel_bytes, map, corner(batch, head, first, panel), done);
      }
    }
  }

  static DEVICE Corner4 corner(int batch, int head, int first, int panel) {
    return {panel * PANEL_COLUMNS, int(u32(head) / Layout::heads_served), first,
            int(broadcast_index(batch, typename Layout::batch{}))};
  }
};

// The operand whose stages carry the descriptions of their tiles from the producer to the consumers.
template <class Plan, class Layout>
class TileOperand : public Operand<Layout> {
 public:
  DEVICE void open(const TensorMap& map, const Tile& tile) {
    this->wait_empty();
    if (elect_one()) ticket() = tile;
    this->load(map, tile.rows.batch, tile.rows.head, tile.rows.first);
  }
  // An empty tile ends the stream.
  DEVICE void close() {
    this->wait_empty();
    if (elect_one()) {
      ticket() = {};
      this->full().arrive_expecting(0);
    }
  }
  DEVICE Tile next_tile() const {
    this->wait_full();
    return ticket();
  }

 private:
  DEVICE Tile& ticket() const {
    static_assert(sizeof(Tile) <= Plan::ticket_bytes);
    return shared_object<Tile>(arena(Plan::tickets) + this->stage() * Plan::ticket_bytes);
  }
};

template <class Plan>
DEVICE i64 row_index(Rows rows, int row) {
  return (i64(rows.out_batch) * Plan::rows + row) * Plan::row_heads + rows.head;
}

// What becomes of one of a thread's two rows. Padding may hold NaN, so zeros are selected rather than multiplied in.
struct RowScale {
  float factor;
  bool is_zero;
};

// One result array, with the tile's rows.
template <class Plan, class Layout>
struct Result {
  using T = typename Layout::Element;
  using Accumulator = Fragment<Layout::columns>;
  using Stage = Staging<T, typename Plan::Staging>;

  const TensorMap& map;
  T* array;

  DEVICE void store(Stage& staging, Rows rows, u32 warp, Accumulator& values, const RowScale (&scales)[2]) const {
    const int first_row = rows.first + warp * WARP_ROWS;
    if (u32(first_row) >= Plan::rows) return;
    UNROLL for (int column = 0; column < Layout::columns; column += Stage::COLUMNS) {
      const int count = min(Stage::COLUMNS, Layout::columns - column);
      Packed<T, Stage::COLUMNS> panel;
      UNROLL for (int pair = 0; pair < Stage::COLUMNS / 8; ++pair) {
        if (8 * pair >= count) continue;
        UNROLL for (int half = 0; half < 2; ++half) {
          const float2 x = values.pair_at(half, column / 8 + pair);
          const RowScale scale = scales[half];
          panel.set(half, pair, {x.x * scale.factor, x.y * scale.factor}, Plan::has_unseeing_rows && scale.is_zero);
        }
      }
      staging.store(map, Corner4{column, rows.head, first_row, rows.out_batch}, panel.words, count);
    }
  }

  // A tile that sees nothing never reaches the consumers: the producer warp writes its zeros.
  DEVICE void store_zeros(Rows rows) const {
    constexpr int CHUNKS_PER_ROW = Layout::size * sizeof(T) / sizeof(uint4);
    const int first = max(rows.first, 0), count = min(rows.first + Plan::tile_rows, Plan::rows) - first;
    NO_UNROLL for (u32 chunk = lane_index(); chunk < count * CHUNKS_PER_ROW; chunk += WARP_THREADS) {
      const i64 row = row_index<Plan>(rows, first + chunk / CHUNKS_PER_ROW);
      reinterpret_cast<uint4*>(array)[row * CHUNKS_PER_ROW + chunk % CHUNKS_PER_ROW] = {};
    }
    __syncwarp();
  }
};
