// The kernels for NEON: a block of sums fills 24 of the 32 registers.
#include "kernels/cpu/task.h"

#ifdef __aarch64__

namespace maxtext {
namespace {
constexpr int kLanes = 4, kBlockRows = 6, kBlockVectors = 4;
#include "kernels/cpu/kernels-inl.h"
}  // namespace

const Kernels kNeon = kKernels<Floats>;
}  // namespace maxtext

#endif  // __aarch64__
