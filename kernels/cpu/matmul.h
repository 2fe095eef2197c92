// Matmuls on the CPU. XLA's own are as fast only when neither operand is transposed: for
// a weight's gradient it copies one first, and it computes bfloat16 more slowly than float32.
#ifndef KERNELS_CPU_MATMUL_H_
#define KERNELS_CPU_MATMUL_H_

#include <memory>

#include "kernels/cpu/pass.h"
#include "kernels/cpu/problem.h"

namespace maxtext {

std::shared_ptr<Pass> Plan(const Matmul& matmul, const Kernels& kernels, int threads);

}  // namespace maxtext

#endif  // KERNELS_CPU_MATMUL_H_
