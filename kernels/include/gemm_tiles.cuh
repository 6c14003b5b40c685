// The tiles of a persistent GEMM, and the order in which a CTA takes them when the plan knows them all.
//
// Each role of a CTA has a source of tiles of its own, and all see the same sequence. A source has `bool next(Tile&)`,
// which stays false once it has been, and `init(readers)` for one thread to call at the start.
#pragma once
#include "raster.cuh"

template <class Plan>
struct alignas(16) GemmTile {
  static constexpr u32 CLUSTER = Plan::cluster_rows * Plan::cluster_columns;
  static constexpr u32 CLUSTERS = Plan::ctas / CLUSTER;
  static constexpr u32 PER_MATRIX = Plan::Raster::rows * Plan::Raster::columns;

  u32 batch, group;
  u32 row, row_end, column;  // Rows from `row_end` on are not this tile's to store.
  u32 depth, depth_end;      // Nor does k from `depth_end` on enter its sum.

  static DEVICE u32 cluster_rank() { return blockIdx.x % CLUSTER; }

  // This CTA's part of the tile at `index` in a matrix of `rows` rows of tiles. Both count whole clusters' tiles.
  static DEVICE GemmTile in_matrix(u32 batch, u32 index, u32 rows = Plan::Raster::rows) {
    const Cell cell = banded<Plan::Raster::columns, Plan::Raster::band, true>(index, rows);
    const u32 row = cell.row * Plan::cluster_rows + cluster_rank() % Plan::cluster_rows;
    const u32 column = cell.column * Plan::cluster_columns + cluster_rank() % Plan::cluster_columns;
    return {batch, 0, row * Plan::tile_rows, Plan::m, column * Plan::tile_columns, 0, Plan::k};
  }

  // The parts of a split k are further batches.
  static DEVICE GemmTile dense(u32 index) {
    GemmTile tile = in_matrix(index / PER_MATRIX, index % PER_MATRIX);
    tile.depth = tile.batch / Plan::batch % Plan::parts * Plan::steps * Plan::step_depth;
    return tile;
  }

  // An empty group takes one step too, whose operands read as zeros.
  DEVICE u32 steps() const {
    return Plan::ragged_k ? max(1u, (depth_end - depth + Plan::step_depth - 1) / Plan::step_depth) : Plan::steps;
  }

  // Which matrix of an operand this tile reads, and which of the result it writes.
  template <class Layout>
  DEVICE u32 matrix_of() const {
    return broadcast_index(batch, typename Layout::batch{}) * Layout::groups + (Layout::groups > 1 ? group : 0);
  }
  DEVICE u32 result_matrix() const { return Plan::ragged_k ? batch * Plan::Groups::count + group : batch; }
};

// Every cluster takes tiles in strides of the grid.
template <class Plan>
class StridedTiles {
  using Tile = GemmTile<Plan>;

 public:
  static DEVICE void init(u32) {}

  DEVICE bool next(Tile& tile) {
    if (index_ >= Plan::parts * Plan::batch * Tile::PER_MATRIX) return false;
    tile = Tile::dense(index_);
    index_ += Tile::CLUSTERS;
    return true;
  }

 private:
  u32 index_ = blockIdx.x / Tile::CLUSTER;
};
