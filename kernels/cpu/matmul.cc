#include "kernels/cpu/matmul.h"

namespace maxtext {

std::shared_ptr<Pass> Plan(const Matmul& p, const Kernels& kernels, int threads) {
  // Large blocks pack each operand fewer times, but every thread needs a few. An element's sum is
  // the same in any block.
  const int64_t rows = CeilDiv(p.m, kTile), columns = CeilDiv(p.n, kTile);
  int64_t down = CeilDiv(rows, kMaxMatmulBlock), across = CeilDiv(columns, kMaxMatmulBlock);
  while (down * across < std::min<int64_t>(2 * threads, rows * columns)) {
    ++(rows * across > columns * down ? down : across);
  }
  return std::make_shared<Pass>(down * across, [=](int64_t task, float* scratch) {
    const int64_t i = task / across, j = task % across;
    const int64_t row = i * rows / down, column = j * columns / across;
    const Block block{row, (i + 1) * rows / down - row, column,
                      (j + 1) * columns / across - column};
    kernels.multiply(p, block, scratch);
  });
}

}  // namespace maxtext
