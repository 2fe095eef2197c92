// Prints the float32 GFLOP/s of nothing but multiply-adds: `fma_peak INSTRUCTION_SET THREADS`.
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#include "kernels/cpu/pass.h"

namespace {

constexpr int kChains = 12;  // Enough independent sums to hide the latency of two units.
constexpr long kRounds = 40'000'000;
volatile float factor = 0.999f, sink;

typedef float Vec4 __attribute__((vector_size(16)));
typedef float Vec8 __attribute__((vector_size(32)));
typedef float Vec16 __attribute__((vector_size(64)));

template <class Vec>
inline __attribute__((always_inline)) void MultiplyAdd() {
  const Vec x = Vec{} + factor;
  Vec sums[kChains];
  for (Vec& sum : sums) sum = Vec{} + factor;
  for (long round = 0; round < kRounds; ++round) {
    _Pragma("GCC unroll 12") for (Vec& sum : sums) sum = sum * x + x;
  }
  _Pragma("GCC unroll 12") for (Vec& sum : sums) sink = sum[0] + sum[sizeof(Vec) / 4 - 1];
}

#ifdef __x86_64__
__attribute__((target("avx512f"))) void Avx512() { MultiplyAdd<Vec16>(); }
__attribute__((target("avx2,fma"))) void Avx2() { MultiplyAdd<Vec8>(); }
#endif
void Narrow() { MultiplyAdd<Vec4>(); }

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3 || !maxtext::FindKernels(argv[1])) return 2;
  void (*work)() = Narrow;
  int lanes = 4;
#ifdef __x86_64__
  if (std::string(argv[1]).rfind("avx512", 0) == 0) work = Avx512, lanes = 16;
  if (argv[1] == std::string("avx2")) work = Avx2, lanes = 8;
#endif
  std::vector<std::thread> threads(std::atoi(argv[2]));
  const auto started = std::chrono::steady_clock::now();
  for (std::thread& thread : threads) thread = std::thread(work);
  for (std::thread& thread : threads) thread.join();
  const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - started;
  std::printf("%.1f\n", 2e-9 * kRounds * kChains * lanes * threads.size() / taken.count());
}
