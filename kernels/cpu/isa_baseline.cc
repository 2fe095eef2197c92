// The kernels for any CPU: 8 registers of sums leave room for products without fused multiply-add.
#include "kernels/cpu/task.h"

namespace maxtext {
namespace {
constexpr int kLanes = 4, kBlockRows = 4, kBlockVectors = 2;
#include "kernels/cpu/kernels-inl.h"
}  // namespace

const Kernels kBaseline = kKernels<Floats>;
}  // namespace maxtext
