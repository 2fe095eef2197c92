// Layers that treat each row alone, each in one pass over memory. XLA makes several.
#ifndef KERNELS_CPU_ROWWISE_H_
#define KERNELS_CPU_ROWWISE_H_

#include <memory>

#include "kernels/cpu/pass.h"
#include "kernels/cpu/rowwise_problem.h"

namespace maxtext {

std::shared_ptr<Pass> Plan(const Rowwise& problem, const Kernels& kernels);

}  // namespace maxtext

#endif  // KERNELS_CPU_ROWWISE_H_
