// The kernels for AVX2: a block of sums fills 12 of the 16 registers.
#include "kernels/cpu/task.h"

#ifdef __x86_64__

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC target("avx2,fma")
#endif

namespace maxtext {
namespace {
constexpr int kLanes = 8, kBlockRows = 6, kBlockVectors = 2;
#include "kernels/cpu/kernels-inl.h"
}  // namespace

const Kernels kAvx2 = kKernels<Floats>;
}  // namespace maxtext

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif  // __x86_64__
