#include "kernels/cpu/rowwise.h"

namespace maxtext {

std::shared_ptr<Pass> Plan(const Rowwise& p, const Kernels& kernels) {
  const int size = RowsOfTask(p.width);
  return std::make_shared<Pass>(CeilDiv(p.rows, size), [=](int64_t task, float*) {
    kernels.rowwise(p, TileSpan(task, p.rows, size));
  });
}

}  // namespace maxtext
