// What the kernels of decoding are given. Activations and sums are always float32.
#ifndef KERNELS_CPU_DECODE_PROBLEM_H_
#define KERNELS_CPU_DECODE_PROBLEM_H_

#include <cstdint>

namespace maxtext::decode {

inline constexpr int kPanel = 64;      // The columns of a matrix that are multiplied together.
inline constexpr int kPage = kPanel;   // Tokens. A page of keys is one panel.
inline constexpr int kMaxRows = 128;   // Of x, or of queries, in a task.
inline constexpr int kMaxPanels = 16;  // In a task.

enum class Storage { kFloat32, kBfloat16, kInt8 };
constexpr int BytesOf(Storage storage) {
  return storage == Storage::kFloat32 ? 4 : storage == Storage::kBfloat16 ? 2 : 1;
}

// Where the weight of input i and output j lies.
enum class Layout {
  kKernel,  // [i / run * run_stride + i % run * row_stride + j]: a layer in a stack for training.
  kTable,   // [j][i]: an embedding.
  kPanels,  // [j / kPanel][i][j % kPanel]: one stream, padded to whole panels.
};

// y[m][n] = x[m][k] w[k][n]
struct Product {
  int64_t m, n, k;
  Storage storage;
  Layout layout;
  int64_t run, run_stride, row_stride;  // For kKernel.
  const float* x;
  const void* w;
  float* y;
};

// The patch of y that one task makes. `first_column` is a multiple of kPanel.
struct Patch {
  int64_t first_row, rows, first_column, columns;
};

// New tokens store their keys and values in one layer's pages, and each attends to its row so far.
// Shapes: T tokens, H query heads, K key-value heads, D head size.
struct PagedAttention {
  int64_t tokens, heads, kv_heads, head_size, pages, table_size;
  int64_t window;  // The tokens that a query sees, itself included; 0 for all.
  float scale;
  bool separate_rows;        // No token reads the page that another writes to.
  Storage storage;           // Of the cache. Not kInt8.
  const float* q;            // [T, H, D]
  const float* k;            // [T, K, D]
  const float* v;            // [T, K, D]
  const int32_t* positions;  // [T]. A token with a negative one is idle, and its output is 0.
  const int32_t* tables;     // [T, table_size]: the pages of each token's row.
  void* keys;                // [pages, K, D, kPage]
  void* values;              // [pages, K, kPage, D]
  float* out;                // [T, H, D]
  float soft_cap = 0;        // If not 0, a scaled score s becomes soft_cap * tanh(s / soft_cap).
  const float* sinks = nullptr;  // [H], or null: one more score for each head, with no value.

  int64_t group() const { return heads / kv_heads; }
  const int32_t* Table(int64_t token) const { return tables + token * table_size; }
  int64_t FirstSeen(int64_t token) const {
    return window && positions[token] >= window ? positions[token] + 1 - window : 0;
  }
  int64_t PageIndex(int64_t page, int64_t kv_head) const {
    return (page * kv_heads + kv_head) * head_size * kPage;
  }
};

// The tokens that one task takes, for one key-value head. Those that share a page are adjacent.
struct Readers {
  const int32_t* tokens;
  int64_t count, kv_head;
};

struct Kernels {
  void (*multiply)(const Product&, const Patch&, float* scratch);
  void (*store)(const PagedAttention&, const Readers&);
  void (*attend)(const PagedAttention&, const Readers&, float* scratch);
};

}  // namespace maxtext::decode

#endif  // KERNELS_CPU_DECODE_PROBLEM_H_
