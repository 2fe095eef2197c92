// One block of a matmul. Included by each isa_*.cc.
//
// The block's sums stay in L2 while the task walks along k. At each step a tile of b stays in L1,
// and meets the step's tiles of a one after another.

// A part of an array whose rows are `stride` apart.
template <class T>
Rows<T> PartOf(const void* array, int64_t stride, Span down, Span across) {
  return {(T*)array + down.first * stride + across.first, stride, down.count, across.count};
}

template <class T>
INLINE void WriteLine(const float* sums, bool accumulate, int width, T* to) {
  for (int i = 0; i < width; i += kLanes) {
    const Vec sum = Load(sums + i);
    StoreFirst(to + i, accumulate ? sum + LoadFirst(to + i, width - i) : sum, width - i);
  }
}

// The operands of a block, by the block's own rows and columns of tiles.
template <class T, class Out, class Lane>
struct Operands {
  static constexpr int kDepth = kTile * Lane::kPerLane;  // Of k, in a step.
  const Matmul& p;
  const Block& block;

  Span M(int64_t row) const { return TileSpan(block.first_row + row, p.m); }
  Span N(int64_t column) const { return TileSpan(block.first_column + column, p.n); }
  Span K(int64_t step) const { return TileSpan(step, p.k, kDepth); }

  Rows<const T> A(int64_t row, int64_t step) const {
    return p.transpose_a ? PartOf<const T>(p.a, p.m, K(step), M(row))
                         : PartOf<const T>(p.a, p.k, M(row), K(step));
  }
  Rows<const T> B(int64_t step, int64_t column) const {
    return p.transpose_b ? PartOf<const T>(p.b, p.k, N(column), K(step))
                         : PartOf<const T>(p.b, p.n, K(step), N(column));
  }
  Rows<Out> C(int64_t row, int64_t column) const {
    return PartOf<Out>(p.c, p.n, M(row), N(column));
  }

  void PackA(int64_t row, int64_t step, float* to) const {
    p.transpose_a ? Lane::PackDown(A(row, step), to) : Lane::PackAcross(A(row, step), to);
  }
  void PackB(int64_t step, int64_t column, float* to) const {
    p.transpose_b ? Lane::PackAcrossAsDown(B(step, column), to)
                  : Lane::PackDown(B(step, column), to);
  }
};

template <class T, class Out, class Lane>
void MultiplyTilesAs(const Matmul& p, const Block& block, float* scratch) {
  const Operands<T, Out, Lane> tiles{p, block};
  const int64_t steps = CeilDiv(p.k, tiles.kDepth);
  float* const right = scratch;
  float* left = right + kTileSize;  // This step's tiles of a, and the next step's.
  float* next_left = left + block.rows * kTileSize;
  float* const sums = next_left + block.rows * kTileSize;
  Prefetcher ahead;

  for (int row = 0; row < block.rows; ++row) tiles.PackA(row, 0, left + row * kTileSize);
  for (int64_t step = 0; step < steps; ++step, std::swap(left, next_left)) {
    const bool is_last = step + 1 == steps;
    const int depth = CeilDiv(tiles.K(step).count, Lane::kPerLane);
    const auto multiply =
        p.transpose_a
            ? (step ? Multiply<kTransposed, kAdd, Lane> : Multiply<kTransposed, kSet, Lane>)
            : (step ? Multiply<kPlain, kAdd, Lane> : Multiply<kPlain, kSet, Lane>);
    for (int column = 0; column < block.columns; ++column) {
      tiles.PackB(step, column, right);
      // Each column also fetches and packs its share of the next step's a.
      const int share = column * block.rows / block.columns;
      const int share_end = is_last ? share : (column + 1) * block.rows / block.columns;
      ahead.Clear();
      for (int row = share; row < share_end; ++row) ahead.Add(tiles.A(row, step + 1));
      if (column + 1 < block.columns) {
        ahead.Add(tiles.B(step, column + 1));
      } else if (!is_last) {
        ahead.Add(tiles.B(step + 1, 0));
      }
      for (int row = 0; row < block.rows; ++row) {
        const Rows<Out> result = tiles.C(row, column);
        float* const sum = sums + (column * block.rows + row) * kTileSize;
        multiply(ahead, result.count, result.width, depth, left + row * kTileSize, right, sum,
                 nullptr);
      }
      for (int row = share; row < share_end; ++row) {
        tiles.PackA(row, step + 1, next_left + row * kTileSize);
      }
    }
  }
  // Row by row across the block, so that the hardware sees long runs to fetch.
  for (int row = 0; row < block.rows; ++row) {
    for (int line = 0; line < tiles.C(row, 0).count; ++line) {
      for (int column = 0; column < block.columns; ++column) {
        const Rows<Out> to = tiles.C(row, column);
        WriteLine(sums + (column * block.rows + row) * kTileSize + line * kTile, p.accumulate,
                  to.width, to.first + line * to.stride);
      }
    }
  }
}

template <class Narrow>
void MultiplyTiles(const Matmul& p, const Block& block, float* scratch) {
  const bool narrow_out = p.c_dtype == Dtype::kBfloat16;
  if (p.dtype == Dtype::kFloat32) {
    (narrow_out ? MultiplyTilesAs<float, Bfloat16, Floats>
                : MultiplyTilesAs<float, float, Floats>)(p, block, scratch);
  } else {
    (narrow_out ? MultiplyTilesAs<Bfloat16, Bfloat16, Narrow>
                : MultiplyTilesAs<Bfloat16, float, Narrow>)(p, block, scratch);
  }
}
