// Decoding on the CPU: products of a few rows with stored weights, and attention over a paged
// cache. A row's result has the same bits in any batch, and on any number of threads.
#ifndef KERNELS_CPU_DECODE_H_
#define KERNELS_CPU_DECODE_H_

#include <string>
#include <vector>

#include "kernels/cpu/decode_problem.h"

namespace maxtext::decode {

// Computes all of the products as one job.
void Run(const std::vector<Product>& products, const Kernels& kernels, int threads);

// Returns what is wrong with the sizes, positions or tables, or "" if nothing is.
std::string Check(const PagedAttention& attention);
void Run(const PagedAttention& attention, const Kernels& kernels, int threads);

}  // namespace maxtext::decode

#endif  // KERNELS_CPU_DECODE_H_
