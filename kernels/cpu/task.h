// The unit of work that a thread takes, and what each instruction set provides to run it.
#ifndef KERNELS_CPU_TASK_H_
#define KERNELS_CPU_TASK_H_

// The *-inl.h files include nothing themselves: a standard header first seen under a `target`
// pragma would leave inline functions that other CPUs cannot run. So all that they need is here.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <thread>
#include <utility>

#include "kernels/cpu/decode_problem.h"
#include "kernels/cpu/delta_problem.h"
#include "kernels/cpu/problem.h"
#include "kernels/cpu/rowwise_problem.h"
#include "kernels/cpu/schedule.h"

namespace maxtext {

// A task keeps a block of tiles packed in cache and streams the other side past it.
inline constexpr int kMaxBlock = 16;
// In tiles: a backward task has five packed operands for each key tile, five for the queries
// and two of scores.
inline constexpr int kScratchTiles = 5 * kMaxBlock + 5 * (kMaxHeadSize / kTile) + 2;

// Forward, [begin, end) counts panels: panel p is query tile p / group of head p % group within
// the key-value head's group. Backward, it counts key tiles.
struct Task {
  int64_t row, kv_head, begin, end;
};

// Backward tasks add to the same d_q. They hand its sum on in key order, so that it has the same
// bits however the keys are cut into tasks. One counter for each [B, H, query tile] holds the `end`
// of the last task that added.
using Turn = std::atomic<int32_t>;

// The part of a matmul's result that one task makes.
struct Block {
  Span rows, columns;
  int panel_size;  // The floats of b that it keeps packed at a time.
};
// The most rows and columns of a block, lanes of k in a step, and floats in a panel.
inline constexpr int kMatmulRows = 576, kMatmulColumns = 1536, kMatmulDepth = 576;
inline constexpr int kMatmulPanel = 128 * 1024;
inline constexpr int kMatmulStride = kMatmulDepth + 16;
// A block's packed rows, its panel and its sums. Pages that a task does not touch cost nothing.
inline constexpr int kMatmulScratch = kMatmulRows * (kMatmulStride + kMatmulColumns) + kMatmulPanel;

struct Kernels {
  void (*forward)(const Problem&, const Schedule&, const ForwardArrays&, const Task&,
                  float* scratch);
  void (*backward)(const Problem&, const Schedule&, const BackwardArrays&, const Task&, Turn* turns,
                   float* scratch);
  void (*multiply)(const Matmul&, const Block&, float* scratch);
  void (*rowwise)(const Rowwise&, Span rows);
  decode::Kernels decode;
  delta::Kernels delta;
};

// Each is defined only on the architecture that has it.
extern const Kernels kAvx512Bf16, kAvx512, kAvx2, kNeon, kBaseline;

}  // namespace maxtext

#endif  // KERNELS_CPU_TASK_H_
