#include "kernels/cpu/matmul.h"

#include <unistd.h>

#include <numeric>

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

Block BlockOf(const Matmul& p, Grid grid, int64_t index) {
  static const int panel_size = PanelSize();
  return {Share(p.m, kRowUnit, grid.down, index / grid.across),
          Share(p.n, kColumnUnit, grid.across, index % grid.across), panel_size};
}

Operand Advanced(Operand x, int64_t elements) {
  return {static_cast<const char*>(x.data) + elements * ByteSize(x.dtype), x.stride, x.dtype};
}

// Returns the matmul of the group that has these rows. It has k = 0 if its result is zero.
Matmul OfGroup(const GroupedMatmul& p, int64_t group, int64_t first_row, int64_t rows) {
  Matmul own = p.whole;
  own.a = Advanced(own.a, first_row * own.a.stride);
  int64_t first_of_c = group * p.group_stride;
  if (own.transpose_a) {
    own.k = rows, own.b = Advanced(own.b, first_row * own.b.stride);
  } else {
    own.m = rows, first_of_c = first_row * own.n;
    if (group == p.groups) own.k = 0;
    if (group < p.groups) own.b = Advanced(own.b, group * p.group_stride);
  }
  own.c = static_cast<char*>(own.c) + first_of_c * ByteSize(own.c_dtype);
  return own;
}

void SetToZero(const Matmul& p, const Block& block) {
  const int size = ByteSize(p.c_dtype);
  for (int64_t row = block.rows.first; row < block.rows.first + block.rows.count; ++row) {
    std::memset(static_cast<char*>(p.c) + (row * p.n + block.columns.first) * size, 0,
                block.columns.count * size);
  }
}

}  // namespace

std::shared_ptr<Pass> Plan(const Matmul& p, const Kernels& kernels, int threads) {
  const Grid grid = p.m && p.n ? ChooseGrid(p, threads) : Grid{0, 0};
  return std::make_shared<Pass>(grid.down * grid.across, [=](int64_t task, float* scratch) {
    kernels.multiply(p, BlockOf(p, grid, task), scratch);
  });
}

bool GroupsFit(const int32_t* sizes, int64_t groups, int64_t rows) {
  for (int64_t group = 0; group < groups; ++group) {
    if (sizes[group] < 0 || (rows -= sizes[group]) < 0) return false;
  }
  return true;
}

std::shared_ptr<Pass> Plan(const GroupedMatmul& p, const Kernels& kernels, int threads) {
  using Part = std::pair<Matmul, Block>;
  std::vector<Part> parts;
  const int64_t used = std::accumulate(p.sizes, p.sizes + p.groups, int64_t{0});
  const auto add = [&](int64_t group, int64_t first_row, int64_t rows) {
    const Matmul own = OfGroup(p, group, first_row, rows);
    if (!own.m || !own.n) return;
    // A group is divided among threads only if it is over half of a thread's share.
    const int64_t sharers = std::clamp<int64_t>(CeilDiv(2 * threads * rows, used + 1), 1, threads);
    const Grid grid = ChooseGrid(own, sharers);
    for (int64_t i = 0; i < grid.down * grid.across; ++i) {
      parts.emplace_back(own, BlockOf(own, grid, i));
    }
  };
  for (int64_t group = 0, row = 0; group < p.groups; row += p.sizes[group++]) {
    add(group, row, p.sizes[group]);
  }
  if (!p.whole.transpose_a) add(p.groups, used, p.whole.m - used);
  // The longest tasks go first, so that the threads end together.
  const auto work = [](const Part& x) {
    return x.first.k * x.second.rows.count * x.second.columns.count;
  };
  std::sort(parts.begin(), parts.end(), [&](auto& a, auto& b) { return work(a) > work(b); });
  const int64_t tasks = parts.size();
  // A group has too few rows to hide the wait for its matrix, so the task before it fetches that.
  for (int64_t task = 0; task + threads < tasks && !p.whole.transpose_a; ++task) {
    const Matmul& next = parts[task + threads].first;
    if (next.k) parts[task].first.next_b = next.b.data;
  }
  return std::make_shared<Pass>(
      tasks, [parts = std::move(parts), kernels](int64_t task, float* scratch) {
        const auto& [matmul, block] = parts[task];
        matmul.k ? kernels.multiply(matmul, block, scratch) : SetToZero(matmul, block);
      });
}

}  // namespace maxtext
