// Classifies attention's tiles by the mask, so that the kernels skip the pairs that it hides.
#ifndef KERNELS_CPU_SCHEDULE_H_
#define KERNELS_CPU_SCHEDULE_H_

#include <algorithm>
#include <cstdint>
#include <vector>

#include "kernels/cpu/problem.h"

namespace maxtext {

// In a partial tile the mask hides some pairs. In a windowed one, the depths may hide some too.
enum class TileKind { kEmpty, kPartial, kWindowed, kFull };

// The tokens of one tile: `count` of them from index `first`.
struct Span {
  int64_t first;
  int count;
};

inline Span TileSpan(int64_t tile, int64_t length, int size = kTile) {
  return {tile * size, static_cast<int>(std::min<int64_t>(size, length - tile * size))};
}

// A partial tile is cut into strips of this many tokens: a whole number of vectors on any CPU.
inline constexpr int kStrip = 16;

// A rectangle of a tile, counted from the tile's first query and first key.
struct Part {
  int first_query, queries, first_key, keys;
};

// Rectangles that together hold every visible pair of a tile, each pair once.
class Parts {
 public:
  // Joins the part to the last one if they make a rectangle, as wide matmuls are faster.
  void Add(Part part);

  const Part* begin() const { return parts_; }
  const Part* end() const { return parts_ + count_; }

 private:
  Part parts_[kTile / kStrip];
  int count_ = 0;
};

// Keeps the least and greatest mask value of each key tile, which is enough to classify any tile.
// With a window it keeps the same of each key tile's depths, and of each query tile's floors.
class Schedule {
 public:
  explicit Schedule(const Problem& problem);

  TileKind Kind(int64_t row, int64_t query_tile, int64_t key_tile) const {
    const Span queries = TileSpan(query_tile, problem_.queries);
    const int64_t first = problem_.offset[row] + queries.first, last = first + queries.count - 1;
    const int64_t first_key = key_tile * kTile;
    const Range& ends = ends_[row * problem_.key_tiles() + key_tile];
    if (first_key > last || ends.greatest <= first) return TileKind::kEmpty;
    if (problem_.depths) {
      const Range& depths = depths_[row * problem_.key_tiles() + key_tile];
      const Range& floors = floors_[row * problem_.query_tiles() + query_tile];
      if (depths.greatest < floors.least) return TileKind::kEmpty;
      if (depths.least < floors.greatest) return TileKind::kWindowed;
    }
    // A short last key tile is never full, so its padding is always masked.
    return first_key + kTile - 1 <= first && ends.least > last ? TileKind::kFull
                                                               : TileKind::kPartial;
  }

  // Cuts a tile into strips of queries, and trims each to the keys that it sees. A part's
  // first key is even, so that it splits no pair of bfloat16.
  Parts CutByQueries(int64_t row, int64_t query_tile, int64_t key_tile) const;
  // The same with queries and keys exchanged.
  Parts CutByKeys(int64_t row, int64_t query_tile, int64_t key_tile) const;

  // Whether any of the key tiles [begin, end) is seen from the query tile.
  bool AnyVisible(int64_t row, int64_t query_tile, int64_t begin, int64_t end) const;

  // The key tile that holds the tile's last query. A query sees itself, so it is never empty.
  int64_t LastKeyTile(int64_t row, int64_t query_tile) const;

 private:
  struct Range {
    int32_t least, greatest;
  };
  static Range RangeOf(const int32_t* values, int count);
  Range Depths(int64_t row, Span keys) const;
  Range Floors(int64_t row, Span queries) const;

  Problem problem_;
  std::vector<Range> ends_, depths_;  // [B, key tiles]
  std::vector<Range> floors_;         // [B, query tiles]
};

}  // namespace maxtext

#endif  // KERNELS_CPU_SCHEDULE_H_
