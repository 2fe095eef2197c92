// The kernels for AVX-512: a block of sums fills 24 of the 32 registers.
#include "kernels/cpu/task.h"

#ifdef __x86_64__

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,fma"))), \
                             apply_to = function)
#else
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,fma")
#endif

namespace maxtext {
namespace {
constexpr int kLanes = 16, kBlockRows = 6, kBlockVectors = 4;
#include "kernels/cpu/kernels-inl.h"
#include "kernels/cpu/pairs-inl.h"
}  // namespace

const Kernels kAvx512 = kKernels<Floats>;
const Kernels kAvx512Bf16 = kKernels<Pairs>;
}  // namespace maxtext

#ifdef __clang__
#pragma clang attribute pop
#endif

#endif  // __x86_64__
