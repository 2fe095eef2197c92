// What the row-wise kernels are given. An array is [rows, width] of the problem's dtype, unless its
// comment or its type says otherwise. All arithmetic is in float32.
#ifndef KERNELS_CPU_ROWWISE_PROBLEM_H_
#define KERNELS_CPU_ROWWISE_PROBLEM_H_

#include <algorithm>
#include <cstdint>
#include <variant>

#include "kernels/cpu/problem.h"

namespace maxtext {

// The rows that a thread takes at a time: enough work to be worth waking it for.
constexpr int RowsOfTask(int64_t width) { return std::max<int64_t>(1, (1 << 16) / width); }

// y = x / sqrt(mean(x^2) + epsilon) * scale
struct RmsNorm {
  float epsilon;
  const void* x;
  const float* scale;  // [width]
  void* y;
};

struct RmsNormGradient {
  float epsilon;
  const void* x;
  const float* scale;
  const void* d_y;
  void* d_x;
  float* d_scale;  // [tasks, width]: each task's own sum, so that no two add to one place.
};

// y = silu(gate) * up
struct Swiglu {
  const void *gate, *up;
  void* y;
};

struct SwigluGradient {
  const void *gate, *up, *d_y;
  void *d_gate, *d_up;
};

// y = silu(gate) * up * weight, with a weight for each row.
struct WeightedSwiglu {
  const void *gate, *up;
  const float* weights;  // [rows]
  void* y;
};

struct WeightedSwigluGradient {
  const void *gate, *up;
  const float* weights;
  const void* d_y;
  void *d_gate, *d_up;
  float* d_weights;
};

// Each row of y is the sum of some rows of x. An index that is out of range adds nothing.
struct SumOfRows {
  int64_t rows_of_x, terms;
  const void* x;
  const int32_t* indices;  // [rows, terms]
  void* y;
};

struct SumOfSquares {
  const void* x;
  float* sums;  // [tasks]: each task's own.
};

// Turns elements i and i + size / 2 of each head of a row, by that row's angle i.
struct Rotation {
  int64_t size;  // Of a head.
  const void* x;
  const float *cos, *sin;  // [rows, size / 2]
  void* y;
};

// The gradient of weight * (cross entropy + z * logsumexp^2). A row of weight 0 gets zeros.
struct CrossEntropy {
  const float* logits;
  const float* z;          // One number.
  const int32_t* targets;  // [rows]
  const float* weights;    // [rows]
  float* logsumexp;        // [rows]
  float* target_logits;    // [rows]: 0 for a target that is out of range.
  void* d_logits;          // May be the logits' own buffer, in float32.
};

struct Rowwise {
  int64_t rows, width;
  Dtype dtype;
  std::variant<RmsNorm, RmsNormGradient, Swiglu, SwigluGradient, WeightedSwiglu,
               WeightedSwigluGradient, SumOfRows, SumOfSquares, Rotation, CrossEntropy>
      arrays;
};

}  // namespace maxtext

#endif  // KERNELS_CPU_ROWWISE_PROBLEM_H_
