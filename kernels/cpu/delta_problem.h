// What the kernels of the gated delta rule are given. All arrays are dense and row-major.
//
// Shapes: B rows, T tokens, K key heads of size Dk, H value heads of size Dv, and C channels.
// maxtext_kernels/delta has the maths, and the same method in JAX.
#ifndef KERNELS_CPU_DELTA_PROBLEM_H_
#define KERNELS_CPU_DELTA_PROBLEM_H_

#include <cstdint>
#include <vector>

#include "kernels/cpu/problem.h"
#include "kernels/cpu/schedule.h"

namespace maxtext::delta {

template <class T>
struct Tokens {
  T* queries;     // [B, T, K, Dk]
  T* keys;        // [B, T, K, Dk]
  T* values;      // [B, T, H, Dv]
  T* log_decays;  // [B, T, H]
  T* rates;       // [B, T, H]
};

struct Rule {
  int64_t rows, length, key_heads, heads;
  int key_size, value_size;
  const int32_t* parents;  // [B, T]: an earlier token, or -1. Tokens are in depth-first order.
  Tokens<const float> tokens;
  // The forward pass has the first, and the backward pass the others.
  float* outputs = nullptr;          // [B, T, H, Dv]
  const float* d_outputs = nullptr;  // [B, T, H, Dv]
  Tokens<float> gradients = {};
};

// A token in an earlier chunk, and the run of a chunk's tokens that descend from it.
struct Entry {
  int64_t token;
  int first, count;
};

// kTile tokens of a row, or its last ones.
struct Chunk {
  Span tokens;
  std::vector<Entry> entries;
  int slot;  // No other chunk has it, from this one until the last that has an entry in it.

  // Its base is the state of its last token's entry. Every later entry into it starts from that.
  bool IsBase(const Entry& entry) const { return entry.first + entry.count == tokens.count; }
  bool has_base() const { return !entries.empty() && IsBase(entries.back()); }
};

// How a row's chunks depend on each other. A chain takes two slots, and each open fork at most one.
struct Route {
  std::vector<Chunk> chunks;
  int slots = 0;
};

// Of a task's workspace, in floats: a block of tokens, and a state.
inline int64_t BlockSize(int width) { return CeilDiv(width, kTile) * kTileSize; }
inline int64_t StateSize(const Rule& p) {
  return CeilDiv(p.key_size, kTile) * BlockSize(p.value_size);
}
// A record is a chunk's base and its updates, or their gradients.
inline int64_t RecordSize(const Rule& p) { return StateSize(p) + BlockSize(p.value_size); }
inline int64_t WorkspaceSize(const Rule& p, const Route& route) {
  const int64_t records = route.slots + (p.outputs ? 0 : route.chunks.size());
  return 7 * BlockSize(p.key_size) + 3 * BlockSize(p.value_size) + 2 * StateSize(p) +
         7 * kTileSize + records * RecordSize(p);
}

// Each channel of y is the sum over a token and its nearest ancestors of x times a filter.
struct Convolution {
  int64_t rows, length, channels, taps;
  const int32_t* parents;  // [B, T]
  const float* x;          // [B, T, C]
  const float* filters;    // [taps, C]. The last tap is on the token itself.
  // The forward pass has the first, and the backward pass the others.
  float* y = nullptr;          // [B, T, C]
  const float* d_y = nullptr;  // [B, T, C]
  float* d_x = nullptr;        // [B, T, C]
  float* d_filters = nullptr;  // [B, taps, C]: each row's share.
};

// Adds runs of N tokens to the states of their rows, in place. The tokens' arrays start with [N].
struct Advance {
  int64_t count, key_heads, heads;
  int key_size, value_size;
  const int32_t* rows;       // [N]. A row has at most one run. Padding has -1, and an output of 0.
  const int32_t* positions;  // [N]. A run that starts at 0 does not read its row's state.
  Tokens<const float> tokens;
  float* states;   // [rows, H, Dk, Dv]
  float* outputs;  // [N, H, Dv]
};

struct Kernels {
  // Either pass, for the value heads of one key head. The workspace is aligned to 64 bytes.
  void (*rule)(const Rule&, const Route&, int64_t row, int64_t key_head, float* workspace);
  void (*convolve)(const Convolution&, int64_t row, Span channels);
  void (*advance)(const Advance&, Span run, int64_t head);
};

}  // namespace maxtext::delta

#endif  // KERNELS_CPU_DELTA_PROBLEM_H_
