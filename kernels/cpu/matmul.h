// Matmuls on the CPU. XLA's own are as fast only when neither operand is transposed: for
// a weight's gradient it copies one first, and it computes bfloat16 more slowly than float32.
#ifndef KERNELS_CPU_MATMUL_H_
#define KERNELS_CPU_MATMUL_H_

#include <memory>

#include "kernels/cpu/pass.h"
#include "kernels/cpu/problem.h"

namespace maxtext {

std::shared_ptr<Pass> Plan(const Matmul& matmul, const Kernels& kernels, int threads);

// A matmul for each group of consecutive rows of a. Rows after the last group are never read.
//
// Without `transpose_a`, the groups divide m. Each has its own b, and the rest of c is set to zero.
// With it they divide k, and so the rows of b too, and each has its own c.
struct GroupedMatmul {
  Matmul whole;  // As if all rows were in the first group. It does not accumulate.
  int64_t groups;
  const int32_t* sizes;  // [groups]
  int64_t group_stride;  // The elements from one group's own matrix to the next one's.
};

// Returns whether no size is negative, and all together are at most `rows`.
bool GroupsFit(const int32_t* sizes, int64_t groups, int64_t rows);

std::shared_ptr<Pass> Plan(const GroupedMatmul& matmul, const Kernels& kernels, int threads);

}  // namespace maxtext

#endif  // KERNELS_CPU_MATMUL_H_
