#include "kernels/cpu/schedule.h"

#include <algorithm>

namespace maxtext {
namespace {

// Trimmed sides are rounded outwards to this, as a matmul is slow on fewer rows.
constexpr int kRowStep = 4;

// The tokens [begin, end) of a tile that has `count`, rounded outwards.
Span Widened(int begin, int end, int count) {
  begin -= begin % kRowStep;
  return {begin, std::min<int>(count, CeilDiv(end, kRowStep) * kRowStep) - begin};
}

Parts Whole(Span queries, Span keys) {
  Parts parts;
  parts.Add({0, queries.count, 0, keys.count});
  return parts;
}

}  // namespace

void Parts::Add(Part part) {
  if (count_ > 0) {
    Part& last = parts_[count_ - 1];
    const bool same_keys = last.first_key == part.first_key && last.keys == part.keys;
    const bool same_queries = last.first_query == part.first_query && last.queries == part.queries;
    if (same_keys && last.first_query + last.queries == part.first_query) {
      last.queries += part.queries;
      return;
    }
    if (same_queries && last.first_key + last.keys == part.first_key) {
      last.keys += part.keys;
      return;
    }
  }
  parts_[count_++] = part;
}

Schedule::Schedule(const Problem& problem) : problem_(problem) {
  ends_.reserve(problem.batch * problem.key_tiles());
  for (int64_t row = 0; row < problem.batch; ++row) {
    for (int64_t tile = 0; tile < problem.key_tiles(); ++tile) {
      const Span keys = TileSpan(tile, problem.keys);
      ends_.push_back(RangeOf(problem.mask + row * problem.keys + keys.first, keys.count));
      if (problem.depths) depths_.push_back(Depths(row, keys));
    }
    for (int64_t tile = 0; problem.depths && tile < problem.query_tiles(); ++tile) {
      floors_.push_back(Floors(row, TileSpan(tile, problem.queries)));
    }
  }
}

Schedule::Range Schedule::RangeOf(const int32_t* values, int count) {
  Range range{values[0], values[0]};
  for (int i = 1; i < count; ++i) {
    range = {std::min(range.least, values[i]), std::max(range.greatest, values[i])};
  }
  return range;
}

Schedule::Range Schedule::Depths(int64_t row, Span keys) const {
  return RangeOf(problem_.depths + row * problem_.keys + keys.first, keys.count);
}

Schedule::Range Schedule::Floors(int64_t row, Span queries) const {
  const Range depths = Depths(row, {problem_.offset[row] + queries.first, queries.count});
  return {depths.least - (problem_.window - 1), depths.greatest - (problem_.window - 1)};
}

Parts Schedule::CutByQueries(int64_t row, int64_t query_tile, int64_t key_tile) const {
  const Span queries = TileSpan(query_tile, problem_.queries);
  const Span keys = TileSpan(key_tile, problem_.keys);
  const TileKind kind = Kind(row, query_tile, key_tile);
  if (kind == TileKind::kFull) return Whole(queries, keys);
  const int32_t* mask = problem_.mask + row * problem_.keys + keys.first;
  Parts parts;
  for (int query = 0; query < queries.count; query += kStrip) {
    const int count = std::min(kStrip, queries.count - query);
    const int64_t position = problem_.offset[row] + queries.first + query;
    int begin = 0, end = std::clamp<int64_t>(position + count - keys.first, 0, keys.count);
    while (begin < end && mask[begin] <= position) ++begin;
    while (begin < end && mask[end - 1] <= position) --end;
    if (kind == TileKind::kWindowed) {
      const int32_t* depths = problem_.depths + row * problem_.keys + keys.first;
      const int32_t floor = Floors(row, {queries.first + query, count}).least;
      while (begin < end && depths[begin] < floor) ++begin;
      while (begin < end && depths[end - 1] < floor) --end;
    }
    if (begin == end) continue;
    const Span seen = Widened(begin, end, keys.count);
    parts.Add({query, count, static_cast<int>(seen.first), seen.count});
  }
  return parts;
}

Parts Schedule::CutByKeys(int64_t row, int64_t query_tile, int64_t key_tile) const {
  const Span queries = TileSpan(query_tile, problem_.queries);
  const Span keys = TileSpan(key_tile, problem_.keys);
  const TileKind kind = Kind(row, query_tile, key_tile);
  if (kind == TileKind::kFull) return Whole(queries, keys);
  const int32_t* mask = problem_.mask + row * problem_.keys + keys.first;
  const int64_t position = problem_.offset[row] + queries.first;
  Parts parts;
  for (int key = 0; key < keys.count; key += kStrip) {
    const int count = std::min(kStrip, keys.count - key);
    const int32_t greatest = *std::max_element(mask + key, mask + key + count);
    int begin = std::clamp<int64_t>(keys.first + key - position, 0, queries.count);
    int end = std::clamp<int64_t>(greatest - position, 0, queries.count);
    if (kind == TileKind::kWindowed) {
      const int32_t deepest = Depths(row, {keys.first + key, count}).greatest;
      while (begin < end && problem_.Floor(row, queries.first + begin) > deepest) ++begin;
      while (begin < end && problem_.Floor(row, queries.first + end - 1) > deepest) --end;
    }
    if (begin == end) continue;
    const Span seeing = Widened(begin, end, queries.count);
    parts.Add({static_cast<int>(seeing.first), seeing.count, key, count});
  }
  return parts;
}

bool Schedule::AnyVisible(int64_t row, int64_t query_tile, int64_t begin, int64_t end) const {
  for (int64_t tile = begin; tile < end; ++tile) {
    if (Kind(row, query_tile, tile) != TileKind::kEmpty) return true;
  }
  return false;
}

int64_t Schedule::LastKeyTile(int64_t row, int64_t query_tile) const {
  const Span queries = TileSpan(query_tile, problem_.queries);
  return (problem_.offset[row] + queries.first + queries.count - 1) / kTile;
}

}  // namespace maxtext
