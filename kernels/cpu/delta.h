// Cuts the gated delta rule and its convolution into tasks.
#ifndef KERNELS_CPU_DELTA_H_
#define KERNELS_CPU_DELTA_H_

#include <memory>

#include "kernels/cpu/pass.h"

namespace maxtext::delta {

// Whether each of the [rows, length] parents is an earlier token, or -1. The plans need that.
bool AreParents(const int32_t* parents, int64_t rows, int64_t length);

std::shared_ptr<Pass> Plan(const Rule& p, const Kernels& kernels);
std::shared_ptr<Pass> Plan(const Convolution& p, const Kernels& kernels);

// Runs on the team of team.h, and returns when it is done.
void Run(const Advance& p, const Kernels& kernels, int threads);

}  // namespace maxtext::delta

#endif  // KERNELS_CPU_DELTA_H_
