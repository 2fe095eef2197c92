// Flash attention on the CPU.
#ifndef KERNELS_CPU_ATTENTION_H_
#define KERNELS_CPU_ATTENTION_H_

#include <memory>
#include <string>

#include "kernels/cpu/pass.h"
#include "kernels/cpu/problem.h"

namespace maxtext {

// What is wrong with the sizes, the mask, the depths or the offsets; empty if nothing is.
std::string FindError(const Problem& problem);

// For a problem that has no error. `threads` only tunes how the work is cut and ordered.
std::shared_ptr<Pass> Plan(const Problem& problem, const ForwardArrays& arrays,
                           const Kernels& kernels, int threads);
std::shared_ptr<Pass> Plan(const Problem& problem, const BackwardArrays& arrays,
                           const Kernels& kernels, int threads);

}  // namespace maxtext

#endif  // KERNELS_CPU_ATTENTION_H_
