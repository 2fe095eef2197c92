#include "kernels/cpu/pass.h"

#include <sys/mman.h>

#include <memory>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace maxtext {
namespace {

struct NamedKernels {
  const char* name;
  const Kernels* kernels;
};

std::vector<NamedKernels> SupportedKernels() {
  std::vector<NamedKernels> all;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    // Only AMD's is faster than two multiply-adds: Intel's takes as long, or longer.
    if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd")) {
      all.push_back({"avx512_bf16", &kAvx512Bf16});
    }
    all.push_back({"avx512", &kAvx512});
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    all.push_back({"avx2", &kAvx2});
  }
#elif defined(__aarch64__)
  all.push_back({"neon", &kNeon});
#endif
  all.push_back({"baseline", &kBaseline});
  return all;
}

// Denormals are a hundred times slower on some CPUs, and tiny probabilities produce them. Setting
// the mode on every thread also keeps the bits from depending on which thread ran a task.
class FlushDenormals {
 public:
  FlushDenormals() { Set(saved_ | kFlush); }
  ~FlushDenormals() { Set(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kFlush = 0x8040;
  static uint64_t Get() { return _mm_getcsr(); }
  static void Set(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
  static constexpr uint64_t kFlush = 1 << 24;
  static uint64_t Get() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void Set(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
  static constexpr uint64_t kFlush = 0;
  static uint64_t Get() { return 0; }
  static void Set(uint64_t) {}
#endif
  const uint64_t saved_ = Get();
};

// Kept for the life of the thread: fresh pages would cost more than a small call does. It is in
// huge pages where the system allows, as small ones land unevenly in L2 and evict each other.
float* ThreadScratch() {
  constexpr size_t kHugePage = 2 << 20;
  struct alignas(kHugePage) Scratch {
    Scratch() {
#ifdef MADV_HUGEPAGE
      madvise(this, sizeof *this, MADV_HUGEPAGE);
#endif
    }
    float data[std::max(kScratchTiles * kTileSize, kMatmulScratch)];
  };
  thread_local const auto scratch = std::make_unique<Scratch>();
  return scratch->data;
}

}  // namespace

std::vector<std::string> InstructionSets() {
  std::vector<std::string> names;
  for (const NamedKernels& entry : SupportedKernels()) names.push_back(entry.name);
  return names;
}

const Kernels* FindKernels(std::string_view instruction_set) {
  for (const NamedKernels& entry : SupportedKernels()) {
    if (instruction_set == entry.name) return entry.kernels;
  }
  return nullptr;
}

void Pass::Work() {
  const FlushDenormals flush;
  float* const scratch = ThreadScratch();
  for (int64_t task = next_++; task < tasks_; task = next_++) run_(task, scratch);
}

}  // namespace maxtext
