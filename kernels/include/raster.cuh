// The order in which a grid of tiles is walked.
#pragma once
#include "base.cuh"

struct Cell {
  u32 row, column;
};

// Walks bands of BAND rows, column by column, so that the tiles in flight share operands in the L2. With SERPENTINE,
// every other band runs backwards and starts on the columns that the band before has just left there.
template <u32 COLUMNS, u32 BAND, bool SERPENTINE>
DEVICE Cell banded(u32 index, u32 rows) {
  const u32 last_height = (rows - 1) % BAND + 1;
  const u32 band = index / (BAND * COLUMNS), within = index % (BAND * COLUMNS);
  const Cell cell =
      band < rows / BAND ? Cell{within % BAND, within / BAND} : Cell{within % last_height, within / last_height};
  return {band * BAND + cell.row, SERPENTINE && band % 2 ? COLUMNS - 1 - cell.column : cell.column};
}
