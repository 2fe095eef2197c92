// Prints the GB/s at which threads read memory, in the best of several ways of doing so:
// `memory_bandwidth BYTES THREADS`.
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

namespace {

constexpr int kLine = 64, kRounds = 3;
constexpr size_t kHugePage = 2 << 20;

// Reads a byte of each cache line, in so many streams, with prefetches so many bytes ahead.
template <int kStreams, int kAhead>
void Read(const char* memory, size_t bytes) {
  const size_t each = bytes / kStreams / kLine * kLine;
  for (int round = 0; round < kRounds; ++round) {
    for (size_t i = 0; i < each; i += kLine) {
      for (int stream = 0; stream < kStreams; ++stream) {
        const char* const line = memory + stream * each + i;
        if (kAhead) __builtin_prefetch(line + kAhead);
        (void)*static_cast<const volatile char*>(line);
      }
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  std::vector<std::thread> threads(std::atoi(argv[2]));
  const size_t share = std::atoll(argv[1]) / threads.size() / kLine * kLine;
  const size_t bytes = share * threads.size();
  char* const memory = (char*)std::aligned_alloc(kHugePage, (bytes / kHugePage + 2) * kHugePage);
  if (!memory) return 1;
#ifdef MADV_HUGEPAGE
  madvise(memory, bytes, MADV_HUGEPAGE);
#endif
  std::memset(memory, 1, bytes);
  double best = 0;
  for (const auto read : {Read<1, 0>, Read<2, 0>, Read<1, 8192>, Read<2, 4096>, Read<4, 2048>}) {
    const auto started = std::chrono::steady_clock::now();
    for (size_t i = 0; i < threads.size(); ++i) {
      threads[i] = std::thread(read, memory + i * share, share);
    }
    for (std::thread& thread : threads) thread.join();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - started;
    best = std::max(best, 1e-9 * kRounds * bytes / taken.count());
  }
  std::printf("%.1f\n", best);
}
