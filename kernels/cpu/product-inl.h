// One patch of a product of a few rows with a matrix of weights. Included by each isa_*.cc.
namespace decoding {

// The least by which prefetching leads in one stream of weights.
constexpr size_t kBytesAhead = 8192;

static_assert(kPanelScratch + kMaxRows * kMaxPanels * kPanel <= kScratchTiles * kTileSize);

INLINE void WriteSums(const Product& p, const Patch& patch, Strided<float> sums) {
  for (int row = 0; row < patch.rows; ++row) {
    float* const to = p.y + (patch.first_row + row) * p.n + patch.first_column;
    for (int i = 0; i < patch.columns; i += kLanes) {
      StoreFirst(to + i, Load(sums.Row(row) + i), patch.columns - i);
    }
  }
}

template <class T>
void MultiplyPanels(const Product& p, const Patch& patch, float* scratch) {
  const Strided<const float> x{p.x + patch.first_row * p.k, p.k};
  const Strided<float> sums{scratch + kPanelScratch, kPanel};
  for (int64_t done = 0; done < patch.columns; done += kPanel) {
    const Strided<const T> w{(const T*)p.w + (patch.first_column + done) * p.k, kPanel};
    for (int64_t i = 0; i < p.k; i += kDepth) {
      // The first block of rows reads all of these weights, so it is the next that are fetched.
      Stream ahead(w.Row(i), std::max(kBytesAhead, kDepth * kPanel * sizeof(T)));
      AddPanel(x.From(0, i), patch.rows, w.From(i, 0), std::min<int64_t>(kDepth, p.k - i), kPanel,
               sums, i == 0, ahead, scratch);
    }
    const int64_t columns = std::min<int64_t>(kPanel, patch.columns - done);
    WriteSums(p, {patch.first_row, patch.rows, patch.first_column + done, columns}, sums);
  }
}

// The rows of a layer in a stack lie far apart. So this goes across a few of them at a time, while
// it prefetches the next few, each from end to end.
template <class T>
void MultiplyKernel(const Product& p, const Patch& patch, float* scratch) {
  const Strided<const float> x{p.x + patch.first_row * p.k, p.k};
  const int64_t most = patch.rows <= kBlockRows ? 16 : patch.rows <= 32 ? 32 : kDepth;
  const Strided<float> sums{scratch + kPanelScratch, CeilDiv(patch.columns, kPanel) * kPanel};
  const auto offset = [&](int64_t i) {
    return i / p.run * p.run_stride + i % p.run * p.row_stride + patch.first_column;
  };
  for (int64_t i = 0, depth; i < p.k; i += depth) {
    depth = std::min(most, p.run - i % p.run);
    const Strided<const T> w{(const T*)p.w + offset(i), p.row_stride};
    Stream ahead;
    if (i + depth < p.k) {
      ahead = {p.w, offset(i + depth) * BytesOf(p.storage), patch.columns * BytesOf(p.storage),
               p.row_stride * BytesOf(p.storage)};
    }
    for (int64_t j = 0; j < patch.columns; j += kPanel) {
      AddPanel(x.From(0, i), patch.rows, w.From(0, j), depth,
               std::min<int64_t>(kPanel, patch.columns - j), sums.From(0, j), i == 0, ahead,
               scratch);
    }
  }
  WriteSums(p, patch, sums);
}

// Lane i of the result is the sum of the lanes of vectors[i].
INLINE Vec SumEach(Vec (&vectors)[kLanes]) {
  UNROLL for (int half = kLanes / 2; half; half /= 2) {
    UNROLL for (int i = 0; i < half; ++i) {
      const Vec a = vectors[i], b = vectors[i + half];
      vectors[i] = Zip<0>(a, b, Lanes{}) + Zip<kLanes / 2>(a, b, Lanes{});
    }
  }
  return vectors[0];
}

// y[kRows][entries] = x[kRows][k] table[entries][k]^T, for up to kLanes entries. Each lane sums
// its own share of the inputs.
template <int kRows, class T>
__attribute__((noinline)) void DotBlock(const float* x, const T* table, int entries, int64_t k,
                                        Strided<float> y, Stream ahead, int64_t bytes_to_fetch) {
  constexpr int kEntries = VectorsFor(kRows, 4);
  const int64_t whole = k / kLanes * kLanes;
  ahead.Pace(bytes_to_fetch, kLanes / kEntries * (k / (kStride * kLanes) + 1));
  Vec lanes[kRows][kLanes];
  for (int first = 0; first < kLanes; first += kEntries) {
    const T* w[kEntries];
    UNROLL for (int e = 0; e < kEntries; ++e) w[e] = table + std::min(first + e, entries - 1) * k;
    Vec sum[kRows][kEntries] = {};
    _Pragma("GCC unroll 1") for (int64_t i = 0; i < whole; i += kLanes) {
      if (i % (kStride * kLanes) == 0) ahead.Advance();
      Vec weight[kEntries];
      UNROLL for (int e = 0; e < kEntries; ++e) weight[e] = Widen(w[e] + i);
      UNROLL for (int r = 0; r < kRows; ++r) {
        Vec input = Load(x + r * k + i);
#ifdef __x86_64__
        asm("" : "+v"(input));  // Else GCC loads it again for each entry.
#endif
        UNROLL for (int e = 0; e < kEntries; ++e) sum[r][e] += input * weight[e];
      }
    }
    if (k % (kStride * kLanes) == 0) ahead.Advance();
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int e = 0; e < kEntries; ++e) lanes[r][first + e] = sum[r][e];
    }
  }
  for (int e = 0; whole < k && e < entries; ++e) {
    T rest[kLanes] = {};
    std::memcpy(rest, table + e * k + whole, (k - whole) * sizeof(T));
    for (int r = 0; r < kRows; ++r) {
      lanes[r][e] += LoadFirst(x + r * k + whole, k - whole) * Widen(rest);
    }
  }
  _Pragma("GCC unroll 1") for (int r = 0; r < kRows; ++r) {
    StoreFirst(y.Row(r), SumEach(lanes[r]), entries);
  }
}

template <class T>
void MultiplyTable(const Product& p, const Patch& patch) {
  const int64_t blocks = CeilDiv(patch.rows, kBlockRows), bytes = kLanes * p.k * sizeof(T);
  for (int64_t j = patch.first_column, end = j + patch.columns; j < end; j += kLanes) {
    const T* const table = (const T*)p.w + j * p.k;
    for (int64_t block = 0; block < blocks; ++block) {
      const int64_t row = patch.first_row + block * patch.rows / blocks;
      const int rows = patch.first_row + (block + 1) * patch.rows / blocks - row;
      const Stream ahead(table, bytes + block * bytes / blocks);
      WithRows(rows, [&](auto count) {
        DotBlock<count()>(p.x + row * p.k, table, std::min<int64_t>(kLanes, end - j), p.k,
                          {p.y + row * p.n + j, p.n}, ahead, bytes / blocks);
      });
    }
  }
}

template <class T>
void MultiplyAs(const Product& p, const Patch& patch, float* scratch) {
  if (p.layout == Layout::kTable) return MultiplyTable<T>(p, patch);
  (p.layout == Layout::kPanels ? MultiplyPanels<T> : MultiplyKernel<T>)(p, patch, scratch);
}

void Multiply(const Product& p, const Patch& patch, float* scratch) {
  if (p.storage == Storage::kInt8) return MultiplyAs<int8_t>(p, patch, scratch);
  (p.storage == Storage::kFloat32 ? MultiplyAs<float> : MultiplyAs<Bfloat16>)(p, patch, scratch);
}

constexpr decode::Kernels kKernels = {Multiply, StoreTokens, Attend};

}  // namespace decoding
