#include "kernels/cpu/matmul.h"

#include <unistd.h>

namespace maxtext {
namespace {

constexpr int kRowUnit = 48, kColumnUnit = 64;  // Whole register blocks, on any instruction set.

// The floats of b to keep packed: half of L2, so that the rows and sums passing through leave it.
int PanelSize() {
  long bytes = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
  bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
  return std::clamp<long>(bytes / 2 / sizeof(float), kMatmulPanel / 2, kMatmulPanel);
}

// The index-th of `parts` nearly equal spans, of whole units.
Span Share(int64_t length, int unit, int64_t parts, int64_t index) {
  const int64_t units = CeilDiv(length, unit), first = index * units / parts * unit;
  return {first, static_cast<int>(std::min(length, (index + 1) * units / parts * unit) - first)};
}

struct Grid {
  int64_t down, across;
};

// Returns the split of the result that the threads finish soonest. A larger block packs less for
// each multiply-add, but the blocks should come out even among the threads.
Grid ChooseGrid(const Matmul& p, int threads) {
  constexpr int kPackingCost = 16;  // Of an element, in multiply-adds.
  const int64_t rows = CeilDiv(p.m, kRowUnit), columns = CeilDiv(p.n, kColumnUnit);
  const Grid least{CeilDiv(rows, kMatmulRows / kRowUnit),
                   CeilDiv(columns, kMatmulColumns / kColumnUnit)};
  Grid best = least;
  int64_t best_cost = std::numeric_limits<int64_t>::max();
  for (int64_t down = least.down; down <= std::min(rows, least.down + threads); ++down) {
    for (int64_t across = least.across; across <= std::min(columns, least.across + threads);
         ++across) {
      const int64_t m = CeilDiv(rows, down) * kRowUnit, n = CeilDiv(columns, across) * kColumnUnit;
      const int64_t cost = CeilDiv(down * across, threads) * (m * n + kPackingCost * (m + n));
      if (cost < best_cost) best = {down, across}, best_cost = cost;
    }
  }
  return best;
}

}  // namespace

std::shared_ptr<Pass> Plan(const Matmul& p, const Kernels& kernels, int threads) {
  static const int panel_size = PanelSize();
  const Grid grid = p.m && p.n ? ChooseGrid(p, threads) : Grid{0, 0};
  return std::make_shared<Pass>(grid.down * grid.across, [=](int64_t task, float* scratch) {
    const Block block{Share(p.m, kRowUnit, grid.down, task / grid.across),
                      Share(p.n, kColumnUnit, grid.across, task % grid.across), panel_size};
    kernels.multiply(p, block, scratch);
  });
}

}  // namespace maxtext
