// How a product's operands get into a ring.
#pragma once
#include "tma.cuh"

// Loads this CTA's share of the boxes that make up one step of an operand. `first` is the tile's row or column, and
// `rank` the CTA's place among those that share the operand.
template <class Layout, class Operands>
DEVICE void load_operand(const TensorMap& map, const Operands& ring, u32 batch, u32 first, u32 depth, u32 rank = 0) {
  constexpr u32 BOXES_PER_PANEL = Layout::panel_rows / Layout::box_rows;
  UNROLL for (u32 round = 0; round < Layout::boxes; round += Layout::sharers) {
    const u32 box = round + rank % Layout::sharers;
    const u32 row = box % BOXES_PER_PANEL * Layout::box_rows, column = box / BOXES_PER_PANEL * Layout::panel_columns;
    const Corner3 at = {int((Layout::k_major ? depth : first) + column), int((Layout::k_major ? first : depth) + row),
                        int(broadcast_index(batch, typename Layout::batch{}))};
    const u32 to = ring.data() + Layout::offset + box * Layout::box_rows * PANEL_ROW_BYTES;
    if constexpr (Layout::read_once) {
      static_assert(Layout::sharers == 1);
      tma::load_once(to, map, at, ring.full());
    } else {
      tma::load<Layout::sharers>(to, map, at, ring.full());
    }
  }
}
