// The arguments of the attention and matmul kernels. All arrays are dense and row-major.
//
// Shapes: B batch, T queries, S keys, H query heads, K key-value heads, D head size,
// Dv that of the values.
#ifndef KERNELS_CPU_PROBLEM_H_
#define KERNELS_CPU_PROBLEM_H_

#include <cstdint>

namespace maxtext {

// Work is done on tiles of kTile queries by kTile keys: 16 KB of scores, which stay in L1.
inline constexpr int kTile = 64;
inline constexpr int kTileSize = kTile * kTile;
inline constexpr int kMaxHeadSize = 256;

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

enum class Dtype { kFloat32, kBfloat16 };
constexpr int ByteSize(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

struct Problem {
  int64_t batch, queries, keys, heads, kv_heads, head_size;
  Dtype dtype;  // Of q, k, v, the output and their gradients. Sums are always float32.
  float scale;
  const void* q;          // [B, T, H, D]
  const void* k;          // [B, S, K, D]
  const void* v;          // [B, S, K, Dv]
  const int32_t* mask;    // [B, S]: the query at position i sees key j when j <= i < mask[j].
  const int32_t* offset;  // [B]: the position of the first query.
  int64_t value_size = head_size;  // Dv, at most D.
  float soft_cap = 0;  // If not 0, a scaled score s becomes soft_cap * tanh(s / soft_cap).
  // [B, S], or null. With them, the query must also be fewer than `window` deeper than the key.
  const int32_t* depths = nullptr;
  int32_t window = 0;

  // The least depth of the keys that a query sees. It needs `depths`.
  int32_t Floor(int64_t row, int64_t query) const {
    return depths[row * keys + offset[row] + query] - (window - 1);
  }
  int64_t group() const { return heads / kv_heads; }
  int64_t query_tiles() const { return CeilDiv(queries, kTile); }
  int64_t key_tiles() const { return CeilDiv(keys, kTile); }
  // The head size is worked through in chunks of kTile, so that every operand is a square tile.
  int chunks() const { return static_cast<int>(CeilDiv(head_size, kTile)); }

  int64_t QueryIndex(int64_t row, int64_t query, int64_t head) const {
    return ((row * queries + query) * heads + head) * head_size;
  }
  int64_t KeyIndex(int64_t row, int64_t key, int64_t kv_head) const {
    return ((row * keys + key) * kv_heads + kv_head) * head_size;
  }
  int64_t OutputIndex(int64_t row, int64_t query, int64_t head) const {
    return ((row * queries + query) * heads + head) * value_size;
  }
  int64_t ValueIndex(int64_t row, int64_t key, int64_t kv_head) const {
    return ((row * keys + key) * kv_heads + kv_head) * value_size;
  }
  int64_t StatisticIndex(int64_t row, int64_t query, int64_t head) const {
    return (row * heads + head) * queries + query;
  }
};

struct ForwardArrays {
  void* out;         // [B, T, H, Dv]
  float* logsumexp;  // [B, H, T]: of the scaled scores, in base e.
};

struct BackwardArrays {
  const void* out;           // [B, T, H, Dv]
  const float* logsumexp;    // [B, H, T]
  const void* d_out;         // [B, T, H, Dv]
  const float* d_logsumexp;  // [B, H, T]
  void* d_q;                 // [B, T, H, D]
  void* d_k;                 // [B, S, K, D]
  void* d_v;                 // [B, S, K, Dv]
  float* d_q_sum;            // [B, T, H, D] of scratch; may be d_q itself in float32.
};

// A matrix whose rows are `stride` elements apart.
struct Operand {
  const void* data;
  int64_t stride;
  Dtype dtype;
};

// c[m][n] = a[m][k] b[k][n], summed in float32 whatever the arrays hold.
struct Matmul {
  int64_t m, n, k;
  bool transpose_a, transpose_b;  // The array is a[k][m], or b[n][k].
  bool accumulate;                // Add to c.
  Dtype dtype;  // Of the products. If that is bfloat16, a float32 operand is rounded as it is read.
  Dtype c_dtype;
  Operand a, b;
  void* c;
  const void* next_b = nullptr;  // If not null, a matrix like b that is likely to be read next.
};

}  // namespace maxtext

#endif  // KERNELS_CPU_PROBLEM_H_
