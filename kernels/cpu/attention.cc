#include "kernels/cpu/attention.h"

#include <algorithm>
#include <limits>
#include <vector>

namespace maxtext {

std::string FindError(const Problem& p) {
  using std::to_string;
  if (p.head_size < 1 || p.head_size > kMaxHeadSize) {
    return "the head size must be from 1 to " + to_string(kMaxHeadSize) + ", not " +
           to_string(p.head_size);
  }
  if (p.value_size < 1 || p.value_size > p.head_size) {
    return "v's head size must be from 1 to that of k";
  }
  if (p.depths && p.window < 1) return "a window holds at least 1 token";
  if (p.kv_heads < 1 || p.heads < 1 || p.heads % p.kv_heads != 0) {
    return "the query heads must be a multiple of the key-value heads";
  }
  // Positions are int32, and a padded tile runs past the last one.
  if (p.keys > std::numeric_limits<int32_t>::max() - 2 * kTile) return "there are too many keys";
  for (int64_t row = 0; row < p.batch; ++row) {
    if (p.offset[row] < 0 || p.offset[row] + p.queries > p.keys) {
      return "offset is " + to_string(p.offset[row]) + ", but must be from 0 to " +
             to_string(p.keys - p.queries) + " (keys minus queries)";
    }
    for (int64_t key = 0; key < p.keys; ++key) {
      const int32_t end = p.mask[row * p.keys + key];
      if (end <= key || end > p.keys) {
        return "mask[" + to_string(row) + ", " + to_string(key) + "] is " + to_string(end) +
               ", but must be from " + to_string(key + 1) + " to " + to_string(p.keys);
      }
      if (p.depths && p.depths[row * p.keys + key] < 0) {
        return "depths[" + to_string(row) + ", " + to_string(key) + "] is negative";
      }
    }
  }
  return "";
}

std::shared_ptr<Pass> Plan(const Problem& p, const ForwardArrays& arrays, const Kernels& kernels,
                           int threads) {
  std::vector<Task> tasks;
  // Panels do not affect each other, so their grouping may follow the number of threads.
  const int64_t panels = p.query_tiles() * p.group();
  const int64_t block =
      std::clamp<int64_t>(p.batch * p.kv_heads * panels / (4 * threads), 1, kMaxBlock / p.chunks());
  for (int64_t row = 0; row < p.batch; ++row) {
    for (int64_t kv_head = 0; kv_head < p.kv_heads; ++kv_head) {
      // Later queries see more keys: the longest tasks go first.
      for (int64_t end = panels; end > 0; end -= block) {
        tasks.push_back({row, kv_head, std::max<int64_t>(0, end - block), end});
      }
    }
  }
  return std::make_shared<Pass>(tasks.size(),
                                [=, schedule = Schedule(p)](int64_t i, float* scratch) {
                                  kernels.forward(p, schedule, arrays, tasks[i], scratch);
                                });
}

std::shared_ptr<Pass> Plan(const Problem& p, const BackwardArrays& arrays, const Kernels& kernels,
                           int threads) {
  std::vector<Task> tasks;
  // Each task packs all the queries that see its keys, so blocks are as large as balance allows.
  const int64_t heads = p.batch * p.kv_heads;
  const int64_t block =
      std::clamp<int64_t>(heads * p.key_tiles() / (3 * threads), 1, kMaxBlock / p.chunks());
  // Within a head, tasks must be taken in key order. Threads get a head each while there are
  // enough, and then never wait for a turn.
  for (int64_t first = 0; first < heads; first += threads) {
    for (int64_t begin = 0; begin < p.key_tiles(); begin += block) {
      for (int64_t head = first; head < std::min(heads, first + threads); ++head) {
        tasks.push_back(
            {head / p.kv_heads, head % p.kv_heads, begin, std::min(p.key_tiles(), begin + block)});
      }
    }
  }
  const auto turns = std::make_shared<std::vector<Turn>>(p.batch * p.heads * p.query_tiles());
  return std::make_shared<Pass>(
      tasks.size(), [=, schedule = Schedule(p)](int64_t i, float* scratch) {
        kernels.backward(p, schedule, arrays, tasks[i], turns->data(), scratch);
      });
}

}  // namespace maxtext
