// From the mask to the tiles that need work.
#ifndef KERNELS_CPU_SCHEDULE_H_
#define KERNELS_CPU_SCHEDULE_H_

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels/cpu/problem.h"

namespace maxtext {

enum class TileKind { kEmpty, kPartial, kFull };

// The tokens of one tile: `count` of them from index `first`.
struct Span {
  int64_t first;
  int count;
};

inline Span TileSpan(int64_t tile, int64_t length, int size = kTile) {
  return {tile * size, static_cast<int>(std::min<int64_t>(size, length - tile * size))};
}

// Keeps the least and greatest mask value of each key tile, which is enough to classify any tile.
class Schedule {
 public:
  explicit Schedule(const Problem& problem);

  TileKind Kind(int64_t row, int64_t query_tile, int64_t key_tile) const {
    const Span queries = TileSpan(query_tile, problem_.queries);
    const int64_t first = problem_.offset[row] + queries.first, last = first + queries.count - 1;
    const int64_t first_key = key_tile * kTile;
    const Ends& ends = ends_[row * problem_.key_tiles() + key_tile];
    if (first_key > last || ends.greatest <= first) return TileKind::kEmpty;
    // A short last key tile is never full, so its padding is always masked.
    return first_key + kTile - 1 <= first && ends.least > last ? TileKind::kFull
                                                               : TileKind::kPartial;
  }

  // Whether any of the key tiles [begin, end) is seen from the query tile.
  bool AnyVisible(int64_t row, int64_t query_tile, int64_t begin, int64_t end) const;

  // The key tile that holds the tile's last query. A query sees itself, so it is never empty.
  int64_t LastKeyTile(int64_t row, int64_t query_tile) const;

 private:
  struct Ends {
    int32_t least, greatest;
  };
  Problem problem_;
  std::vector<Ends> ends_;  // [B, key tiles]
};

}  // namespace maxtext

#endif  // KERNELS_CPU_SCHEDULE_H_
