// Operations on tiles: float arrays whose rows are kTile apart. Included by each isa_*.cc.
//
// A block of tokens is packed into one tile for each chunk of the head size, either as it lies
// ([token][element]) or transposed ([element][token]). Packing makes every stride a constant,
// fills lanes of four bytes and pads with zeros, so the matmuls below meet no special case.

INLINE int ChunkWidth(int head_size, int chunk) {
  return std::min(kTile, head_size - chunk * kTile);
}

// Where a block of tokens lies in an array of the problem.
template <class T>
struct Rows {
  T* first;
  int64_t stride;
  int count, width;
};

template <class T>
Rows<T> QueryRows(const Problem& p, const void* array, int64_t row, Span span, int64_t head) {
  return {(T*)array + p.QueryIndex(row, span.first, head), p.heads * p.head_size, span.count,
          static_cast<int>(p.head_size)};
}

template <class T>
Rows<T> KeyRows(const Problem& p, const void* array, int64_t row, Span span, int64_t kv_head) {
  return {(T*)array + p.KeyIndex(row, span.first, kv_head), p.kv_heads * p.head_size, span.count,
          static_cast<int>(p.head_size)};
}

template <class T>
Rows<T> OutputRows(const Problem& p, const void* array, int64_t row, Span span, int64_t head) {
  return {(T*)array + p.OutputIndex(row, span.first, head), p.heads * p.value_size, span.count,
          static_cast<int>(p.value_size)};
}

template <class T>
Rows<T> ValueRows(const Problem& p, const void* array, int64_t row, Span span, int64_t kv_head) {
  return {(T*)array + p.ValueIndex(row, span.first, kv_head), p.kv_heads * p.value_size, span.count,
          static_cast<int>(p.value_size)};
}

// The place of an element in a block that is packed as it lies.
INLINE int Packed(int token, int element) {
  return element / kTile * kTileSize + token * kTile + element % kTile;
}

template <class T>
void Pack(Rows<const T> from, float* to) {
  for (int token = 0; token < from.count; ++token) {
    const T* source = from.first + token * from.stride;
    int i = 0;
    for (; i + kTile <= from.width; i += kTile) {
      float* row = to + Packed(token, i);
      UNROLL for (int j = 0; j < kTile; j += kLanes) Store(row + j, Load(source + i + j));
    }
    for (; i < from.width; i += kLanes) {
      Store(to + Packed(token, i), LoadFirst(source + i, from.width - i));
    }
  }
}

template <class T>
void Unpack(const float* from, Rows<T> to) {
  for (int token = 0; token < to.count; ++token) {
    T* target = to.first + token * to.stride;
    int i = 0;
    for (; i + kTile <= to.width; i += kTile) {
      const float* row = from + Packed(token, i);
      UNROLL for (int j = 0; j < kTile; j += kLanes) Store(target + i + j, Load(row + j));
    }
    for (; i < to.width; i += kLanes)
      StoreFirst(target + i, Load(from + Packed(token, i)), to.width - i);
  }
}

// Interleaves a and b within each group of four lanes, from the group's lane kStart on.
template <int kStart, int... kLane>
INLINE Vec ZipFours(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
  return Shuffle<(kLane / 4 * 4 + kStart + kLane % 4 / 2 + kLane % 2 * kLanes)...>(a, b);
}

// Exchanges the odd groups of kWidth lanes in a with the even groups in b.
template <int kWidth, int... kLane>
INLINE void SwapGroups(Vec& a, Vec& b, std::integer_sequence<int, kLane...>) {
  const Vec even = Shuffle<(kLane & kWidth ? kLanes + kLane - kWidth : kLane)...>(a, b);
  b = Shuffle<(kLane & kWidth ? kLanes + kLane : kLane + kWidth)...>(a, b);
  a = even;
}

// Transposes squares of four, and then moves them: on x86, each shuffle is then one instruction.
template <int kWidth = kLanes>
INLINE void Transpose(Vec (&square)[kLanes]) {
  if constexpr (kWidth == 4) {
    UNROLL for (int i = 0; i < 2 * kLanes; i += 4) {  // Two rounds.
      Vec* const rows = square + i % kLanes;
      const Vec a = rows[0], b = rows[1], c = rows[2], d = rows[3];
      rows[0] = ZipFours<0>(a, c, Lanes{}), rows[1] = ZipFours<2>(a, c, Lanes{});
      rows[2] = ZipFours<0>(b, d, Lanes{}), rows[3] = ZipFours<2>(b, d, Lanes{});
    }
  } else {
    constexpr int kHalf = kWidth / 2;
    Transpose<kHalf>(square);
    UNROLL for (int i = 0; i < kLanes; ++i) {
      if (!(i & kHalf)) SwapGroups<kHalf>(square[i], square[i + kHalf], Lanes{});
    }
  }
}

// `load(token, element)` gives a vector from that element on.
template <class Loader>
INLINE void StoreTransposed(int count, int width, Loader load, float* to) {
  for (int token = 0; token < count; token += kLanes) {
    for (int element = 0; element < width; element += kLanes) {
      Vec square[kLanes];
      UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = token + i < count ? load(token + i, element) : Vec{};
      }
      Transpose(square);
      UNROLL for (int i = 0; i < kLanes; ++i) Store(to + (element + i) * kTile + token, square[i]);
    }
  }
}

template <class T>
struct FloatsAcross {
  Rows<const T> from;
  INLINE Vec operator()(int token, int element) const {
    return LoadFirst(from.first + token * from.stride + element, from.width - element);
  }
};

// Brings what will be packed next into L2 while matmuls are being computed. Its rows lie far
// apart, so the hardware cannot guess them, and packing would wait on memory for each.
class Prefetcher {
 public:
  void Clear() { count_ = current_ = 0; }

  template <class T>
  void Add(Rows<T> rows) {
    if (count_ == kCapacity || rows.count <= 0) return;
    queue_[count_++] = {(const char*)rows.first, static_cast<int64_t>(rows.stride * sizeof(T)),
                        rows.count, static_cast<int>(rows.width * sizeof(T))};
  }

  // Few lines at a time: a core has only about ten misses in flight, and stalls on the next.
  INLINE void Step() {
    for (int lines = 0; lines < kLinesPerStep && current_ < count_;) {
      Rows<const char>& rows = queue_[current_];
      for (int at = 0; at < rows.width; at += 64, ++lines)
        __builtin_prefetch(rows.first + at, 0, 2);
      if (--rows.count == 0) {
        ++current_;
      } else {
        rows.first += rows.stride;
      }
    }
  }

 private:
  static constexpr int kCapacity = 2 * kMaxBlock + 4;
  static constexpr int kLinesPerStep = kLanes * kBlockVectors > 16 ? 8 : 4;
  Rows<const char> queue_[kCapacity];
  int count_ = 0, current_ = 0;
};

enum Left { kPlain, kTransposed };      // Whether the left operand is a[m][k] or a[k][m].
enum Into { kSet, kAdd, kRescaleAdd };  // c = ab, c += ab, or c = c * factors[m] + ab.

// What a lane of a packed operand holds: here one float, and in pairs-inl.h two bfloat16.
struct Floats {
  static constexpr int kPerLane = 1;
  static INLINE Vec MultiplyAdd(const float* left, Vec right, Vec sum) {
    return sum + Splat(*left) * right;
  }
  // By whether the summed axis runs across the source's rows or down them.
  template <class T>
  static void PackAcross(Rows<const T> from, float* to) {
    Pack(from, to);
  }
  template <class T>
  static void PackDown(Rows<const T> from, float* to) {
    Pack(from, to);
  }
  template <class T>
  static void PackAcrossAsDown(Rows<const T> from, float* to) {
    StoreTransposed(from.count, from.width, FloatsAcross<T>{from}, to);
  }
  // The first rows of a tile of floats as an operand. `spare` may be the tile itself.
  static const float* Across(const float* tile, int /*rows*/, float* /*spare*/) { return tile; }
  static const float* Down(const float* tile, int /*rows*/, float* /*spare*/) { return tile; }
};

// kM rows by kN vectors of a matmul, summed in registers.
template <Left kLeft, Into kInto, class Lane, int kM, int kN>
INLINE void MultiplyBlock(int k, const float* a, const float* b, float* c, const float* factors) {
  Vec sums[kM][kN];
  UNROLL for (int m = 0; m < kM; ++m) { UNROLL for (int n = 0; n < kN; ++n) sums[m][n] = Vec{}; }
  _Pragma("GCC unroll 4") for (int i = 0; i < k; ++i) {
    Vec right[kN];
    UNROLL for (int n = 0; n < kN; ++n) right[n] = Load(b + i * kTile + n * kLanes);
    UNROLL for (int m = 0; m < kM; ++m) {
      const float* left = kLeft == kPlain ? a + m * kTile + i : a + i * kTile + m;
      UNROLL for (int n = 0; n < kN; ++n) sums[m][n] =
          Lane::MultiplyAdd(left, right[n], sums[m][n]);
    }
  }
  UNROLL for (int m = 0; m < kM; ++m) {
    UNROLL for (int n = 0; n < kN; ++n) {
      float* to = c + m * kTile + n * kLanes;
      if (kInto == kAdd) sums[m][n] += Load(to);
      if (kInto == kRescaleAdd) sums[m][n] += Load(to) * factors[m];
      Store(to, sums[m][n]);
    }
  }
}

// kM rows of the matmul: blocks of kN vectors, then the rest in narrower ones.
template <Left kLeft, Into kInto, class Lane, int kM, int kN>
INLINE void MultiplyRows(Prefetcher& ahead, int done, int n, int k, const float* a, const float* b,
                         float* c, const float* factors) {
  for (; RoundUpToLanes(n) - done >= kN * kLanes; done += kN * kLanes) {
    ahead.Step();
    MultiplyBlock<kLeft, kInto, Lane, kM, kN>(k, a, b + done, c + done, factors);
  }
  if constexpr (kN > 1) {
    if (done < n) MultiplyRows<kLeft, kInto, Lane, kM, kN / 2>(ahead, done, n, k, a, b, c, factors);
  }
}

// c[m][n] from a and b[k][n], for m, n and k up to kTile. n is rounded up to whole vectors.
// Rows are the outer loop: a narrow strip of b, c and a together would overfill a few sets of L1.
template <Left kLeft, Into kInto, class Lane, int kM = kBlockRows>
void Multiply(Prefetcher& ahead, int m, int n, int k, const float* a, const float* b, float* c,
              const float* factors = nullptr) {
  if constexpr (kM == kBlockRows && kBlockVectors > 2) {
    // A single column of vectors needs more rows to keep enough sums in flight.
    for (; n <= kLanes && m >= 8; m -= 8, a += kLeft == kPlain ? 8 * kTile : 8, c += 8 * kTile) {
      MultiplyRows<kLeft, kInto, Lane, 8, 1>(ahead, 0, n, k, a, b, c, factors);
      if (kInto == kRescaleAdd) factors += 8;
    }
  }
  // Eight rows go as two fours, since single rows are slow.
  for (; m >= kM && (kM != 6 || m != 8);
       m -= kM, a += kLeft == kPlain ? kM * kTile : kM, c += kM * kTile) {
    MultiplyRows<kLeft, kInto, Lane, kM, kBlockVectors>(ahead, 0, n, k, a, b, c, factors);
    if (kInto == kRescaleAdd) factors += kM;
  }
  if constexpr (kM > 1) {
    if (m > 0) Multiply<kLeft, kInto, Lane, (kM > 4 ? 4 : 1)>(ahead, m, n, k, a, b, c, factors);
  }
}

// dots[m][n]: each token of a plain block against each token of a transposed one.
template <class Lane>
void Dots(Prefetcher& ahead, int m, int n, int head_size, const float* plain,
          const float* transposed, float* dots) {
  const int depth = CeilDiv(head_size, Lane::kPerLane);
  Multiply<kPlain, kSet, Lane>(ahead, m, n, ChunkWidth(depth, 0), plain, transposed, dots);
  for (int chunk = 1; chunk * kTile < depth; ++chunk) {
    Multiply<kPlain, kAdd, Lane>(ahead, m, n, ChunkWidth(depth, chunk), plain + chunk * kTileSize,
                                 transposed + chunk * kTileSize, dots);
  }
}

// Adds to each of the m tokens of `sums` the k tokens of `terms`, weighted by the left operand
// `weights`. Both blocks are plain.
template <Left kLeft, Into kInto, class Lane>
void AddWeighted(Prefetcher& ahead, int m, int k, int head_size, const float* weights,
                 const float* terms, float* sums, const float* factors = nullptr) {
  for (int chunk = 0; chunk * kTile < head_size; ++chunk) {
    Multiply<kLeft, kInto, Lane>(ahead, m, ChunkWidth(head_size, chunk), CeilDiv(k, Lane::kPerLane),
                                 weights, terms + chunk * kTileSize, sums + chunk * kTileSize,
                                 factors);
  }
}
