// One block of a matmul. Included by each isa_*.cc.
//
// The task walks along k in steps. At each it packs b a panel at a time. The panel stays in L2
// while the rows of a pass it, kBlockRows at a time, each summed over the whole step in registers.
// Whatever is read next is prefetched between the multiply-adds.
namespace matmul {

constexpr int kStrip = kBlockVectors * kLanes;  // The columns that are summed at once.
constexpr int kSlab = 48;                       // The rows of a that are packed at once.
static_assert(kSlab % kBlockRows == 0 && kSlab % kLanes == 0 && kMatmulRows % kSlab == 0);

// A part of an operand, as it lies in memory.
struct Part {
  const char* first;
  int64_t stride;  // In bytes.
  int count, width;
  Dtype dtype;

  int bytes() const { return width * ByteSize(dtype); }
  template <class T>
  const T* Row(int row) const {
    return reinterpret_cast<const T*>(first + row * stride);
  }
};

INLINE Part PartOf(const Operand& x, Span down, Span across) {
  const int size = ByteSize(x.dtype);
  return {static_cast<const char*>(x.data) + (down.first * x.stride + across.first) * size,
          x.stride * size, down.count, across.count, x.dtype};
}

// Brings a part into L2, a line at a time: a core has few misses in flight, and stalls on more.
class LinePrefetcher {
 public:
  LinePrefetcher() = default;
  explicit LinePrefetcher(Part part)
      : row_(part.first), stride_(part.stride), rows_(part.count), bytes_(part.bytes()) {}

  INLINE bool Step() {
    if (rows_ <= 0) return false;
    __builtin_prefetch(row_ + at_, 0, 2);
    if ((at_ += 64) >= bytes_) at_ = 0, row_ += --rows_ ? stride_ : 0;
    return true;
  }

 private:
  const char* row_ = nullptr;
  int64_t stride_ = 0;
  int rows_ = 0, bytes_ = 0, at_ = 0;
};

// Reads lanes from a part that holds T. With kRound, floats are first rounded to bfloat16.
template <class T, class Lane, bool kRound>
struct Reader {
  Part part;

  static INLINE Vec Values(const T* from, int count) {
    const Vec x = LoadFirst(from, count);
    if constexpr (!kRound) return x;
    const Bits bits = (Bits)x;
    return x == x ? (Vec)((bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000) : Splat(NAN);
  }

  // Where k runs across the rows: the lanes of one row, from lane `lane` on.
  INLINE Vec Across(int row, int lane) const {
    const T* from = part.Row<T>(row) + lane * Lane::kPerLane;
    const int left = part.width - lane * Lane::kPerLane;
    if constexpr (Lane::kPerLane == 1) {
      return Values(from, left);
    } else if constexpr (sizeof(T) == 2) {
      if (left >= 2 * kLanes) return LoadAs<Vec>(from);
      Vec padded{};
      std::memcpy(&padded, from, left * sizeof(T));
      return padded;
    } else {
      const Vec second = left > kLanes ? LoadFirst(from + kLanes, left - kLanes) : Vec{};
      return Lane::Round(LoadFirst(from, left), second);
    }
  }

  // Where k runs down the rows: lane `lane` of each column, from column `column` on.
  INLINE Vec Down(int lane, int column) const {
    const int row = lane * Lane::kPerLane, left = part.width - column;
    const Vec first = Values(part.Row<T>(row) + column, left);
    if constexpr (Lane::kPerLane == 1) return first;
    const Vec second = row + 1 < part.count ? Values(part.Row<T>(row + 1) + column, left) : Vec{};
    return (Vec)((Bits)first >> 16 | (Bits)second);
  }
};

// Packs a part as rows of lanes. Row r, from lane i on, goes to place(r, i).
template <bool kAcross, bool kTranspose, class T, class Lane, bool kRound, class Place>
void PackAs(Part part, Place place) {
  const Reader<T, Lane, kRound> reader{part};
  const int rows = kAcross ? part.count : CeilDiv(part.count, Lane::kPerLane);
  const int lanes = kAcross ? CeilDiv(part.width, Lane::kPerLane) : part.width;
  for (int row = 0; row < rows; row += kTranspose ? kLanes : 1) {
    for (int lane = 0; lane < lanes; lane += kLanes) {
      if constexpr (kTranspose) {
        Vec square[kLanes];
        UNROLL for (int i = 0; i < kLanes; ++i) {
          const int at = std::min(row + i, rows - 1);  // What repeats the last row is never used.
          square[i] = kAcross ? reader.Across(at, lane) : reader.Down(at, lane);
        }
        Transpose(square);
        UNROLL for (int i = 0; i < kLanes; ++i) Store(place(lane + i, row), square[i]);
      } else {
        Store(place(row, lane), kAcross ? reader.Across(row, lane) : reader.Down(row, lane));
      }
    }
  }
}

// kAcross: k runs across the part's rows. kNarrow: the matmul is of bfloat16.
template <bool kAcross, bool kTranspose, class Lane, bool kNarrow, class Place>
void PackPart(Part part, Place place) {
  if (part.dtype == Dtype::kBfloat16) {
    return PackAs<kAcross, kTranspose, Bfloat16, Lane, false>(part, place);
  }
  PackAs<kAcross, kTranspose, float, Lane, kNarrow>(part, place);
}

// Packed a is [row][k], with a stride that keeps a block's rows in different sets of L1.
struct InRows {
  float* packed;
  INLINE float* operator()(int row, int k) const { return packed + row * kMatmulStride + k; }
};

// Packed b is [strip][k][column in the strip].
struct InStrips {
  float* packed;
  int depth;
  INLINE float* operator()(int k, int column) const {
    return packed + (column / kStrip * depth + k) * kStrip + column % kStrip;
  }
};

// Rows of a as the multiply-adds read them: packed, or in a itself if that already holds lanes.
struct Slab {
  const char* first;
  int64_t stride;  // In bytes.
};

// Adds step i of k to a register block's sums.
template <class Lane, int kN>
INLINE void MultiplyAdd(Slab a, const float* b, int i, Vec (&sums)[kBlockRows][kN]) {
  Vec right[kN];
  UNROLL for (int n = 0; n < kN; ++n) right[n] = Load(b + i * kStrip + n * kLanes);
  UNROLL for (int m = 0; m < kBlockRows; ++m) {
    const float left = LoadAs<float>(a.first + m * a.stride + i * sizeof(float));
    UNROLL for (int n = 0; n < kN; ++n) sums[m][n] = Lane::MultiplyAdd(&left, right[n], sums[m][n]);
  }
}

// Where the sums of a register block go.
struct Target {
  const float* earlier;  // The sums of the earlier steps, if any.
  int64_t earlier_stride;
  float* wide;       // The new sums go to one of these two.
  Bfloat16* narrow;  // It is added to if `add_to_narrow`.
  int64_t stride;
  bool add_to_narrow;
};

template <int kN>
__attribute__((noinline)) void WriteBlock(const Vec (&sums)[kBlockRows][kN], const Target& to,
                                          int rows, int columns) {
  for (int m = 0; m < rows; ++m) {
    for (int n = 0; n < kN && n * kLanes < columns; ++n) {
      const int64_t at = m * to.stride + n * kLanes, left = columns - n * kLanes;
      Vec sum = sums[m][n];
      if (to.earlier) sum += LoadFirst(to.earlier + m * to.earlier_stride + n * kLanes, left);
      if (to.add_to_narrow) sum += LoadFirst(to.narrow + at, left);
      to.wide ? StoreFirst(to.wide + at, sum, left) : StoreFirst(to.narrow + at, sum, left);
    }
  }
}

// What is fetched during the multiply-adds, most urgent first.
struct Ahead {
  LinePrefetcher rows, panel;
};

// kBlockRows rows by kN vectors, of which `rows` and `columns` are real.
template <class Lane, int kN>
void SumBlock(int depth, Slab a, const float* b, const Target& to, int rows, int columns,
              Ahead& ahead) {
  constexpr int kRun = 8;  // Steps of k between prefetches.
  Vec sums[kBlockRows][kN];
  UNROLL for (int m = 0; m < kBlockRows; ++m) {
    UNROLL for (int n = 0; n < kN; ++n) sums[m][n] = Vec{};
  }
  const char* result = to.wide ? (const char*)to.wide : (const char*)to.narrow;
  const int size = to.wide ? 4 : 2;
  LinePrefetcher next = ahead.rows, panel = ahead.panel;
  for (int run = 0; run < depth / kRun;
       ++run, a.first += kRun * sizeof(float), b += kRun * kStrip) {
    if (run < rows) {
      UNROLL for (int at = 0; at < kN * kLanes * 4; at += 64) {
        __builtin_prefetch(result + run * to.stride * size + at, 1, 2);
      }
    } else {
      UNROLL for (int i = 0; i < (kStrip > 16 ? 2 : 1); ++i) next.Step() || panel.Step();
    }
    _Pragma("GCC unroll 2") for (int i = 0; i < kRun; ++i) MultiplyAdd<Lane>(a, b, i, sums);
  }
  for (int i = 0; i < depth % kRun; ++i) MultiplyAdd<Lane>(a, b, i, sums);
  ahead = {next, panel};

  if (to.wide && rows == kBlockRows && columns == kN * kLanes) {
    const float* const earlier = to.earlier;
    float* const wide = to.wide;
    const int64_t stride = to.stride;  // The earlier sums lie where the new ones go.
    UNROLL for (int m = 0; m < kBlockRows; ++m) {
      UNROLL for (int n = 0; n < kN; ++n) {
        const int64_t at = m * stride + n * kLanes;
        Store(wide + at, earlier ? sums[m][n] + Load(earlier + at) : sums[m][n]);
      }
    }
    return;
  }
  Vec spilled[kBlockRows][kN];
  UNROLL for (int m = 0; m < kBlockRows; ++m) {
    UNROLL for (int n = 0; n < kN; ++n) spilled[m][n] = sums[m][n];
  }
  WriteBlock(spilled, to, rows, columns);
}

template <class Lane, bool kNarrow>
class Task {
 public:
  Task(const Matmul& p, const Block& block, float* scratch)
      : p_(p),
        block_(block),
        depth_(StepDepth(p.k)),
        steps_(CeilDiv(p.k, depth_)),
        panel_width_(PanelWidth(block)),
        rows_(scratch),
        panel_(rows_ + kMatmulRows * kMatmulStride),
        sums_(panel_ + kMatmulPanel) {}

  void Run() {
    const int panels = CeilDiv(block_.columns.count, panel_width_);
    for (int64_t step = 0; step < steps_; ++step) {
      for (int panel = 0; panel < panels; ++panel) {
        const InStrips strips{panel_, RoundUpToLanes(Lanes(step))};
        p_.transpose_b ? PackPart<true, true, Lane, kNarrow>(B(step, panel), strips)
                       : PackPart<false, false, Lane, kNarrow>(B(step, panel), strips);
        const bool is_last = panel + 1 == panels;
        ahead_.panel = !is_last            ? LinePrefetcher(B(step, panel + 1))
                       : step + 1 < steps_ ? LinePrefetcher(B(step + 1, 0))
                                           : FirstPanelOfNextB();
        for (int slab = 0; slab * kSlab < block_.rows.count; ++slab) {
          if (panel == 0 && !IsReadInPlace(step, slab)) {
            const InRows rows{rows_ + slab * kSlab * kMatmulStride};
            p_.transpose_a ? PackPart<false, true, Lane, kNarrow>(A(step, slab), rows)
                           : PackPart<true, false, Lane, kNarrow>(A(step, slab), rows);
          }
          ahead_.rows = SlabAfter(step, panel, is_last, slab);
          MultiplySlab(step, Within(block_.rows, slab, kSlab), slab, panel, strips);
        }
      }
    }
  }

 private:
  // Equal steps, which depend on k alone: so an element has the same bits in any block.
  static int StepDepth(int64_t k) {
    constexpr int kUnit = kLanes * Lane::kPerLane;
    return CeilDiv(CeilDiv(k, CeilDiv(k, kMatmulDepth * Lane::kPerLane)), kUnit) * kUnit;
  }

  // Equal panels, of whole strips.
  int PanelWidth(const Block& block) const {
    const int most = std::max(1, block.panel_size / (depth_ / Lane::kPerLane * kStrip));
    const int strips = CeilDiv(block.columns.count, kStrip);
    return CeilDiv(strips, CeilDiv(strips, most)) * kStrip;
  }

  static Span Within(Span whole, int64_t index, int size) {
    const Span part = TileSpan(index, whole.count, size);
    return {whole.first + part.first, part.count};
  }
  Span K(int64_t step) const { return TileSpan(step, p_.k, depth_); }
  int Lanes(int64_t step) const { return CeilDiv(K(step).count, Lane::kPerLane); }

  Part A(int64_t step, int slab) const {
    const Span rows = Within(block_.rows, slab, kSlab);
    return p_.transpose_a ? PartOf(p_.a, K(step), rows) : PartOf(p_.a, rows, K(step));
  }
  Part B(int64_t step, int panel) const {
    const Span columns = Within(block_.columns, panel, panel_width_);
    return p_.transpose_b ? PartOf(p_.b, columns, K(step)) : PartOf(p_.b, K(step), columns);
  }

  LinePrefetcher FirstPanelOfNextB() const {
    if (!p_.next_b) return {};
    Part part = B(0, 0);
    part.first = static_cast<const char*>(p_.next_b);
    return LinePrefetcher(part);
  }

  // Whether a slab lies in a as whole register blocks of whole lanes, and so needs no packing.
  bool IsReadInPlace(int64_t step, int slab) const {
    const Part part = A(step, slab);
    return !p_.transpose_a && part.dtype == p_.dtype &&
           ByteSize(part.dtype) * Lane::kPerLane == sizeof(float) && part.count % kBlockRows == 0 &&
           part.width % Lane::kPerLane == 0;
  }

  Slab SlabAt(int64_t step, int slab) const {
    if (IsReadInPlace(step, slab)) return {A(step, slab).first, A(step, slab).stride};
    return {reinterpret_cast<const char*>(rows_ + slab * kSlab * kMatmulStride), kMatmulStride * 4};
  }

  // The rows that are used next. A slab is packed for a step's first panel, and kept for the rest.
  LinePrefetcher SlabAfter(int64_t step, int panel, bool is_last_panel, int slab) const {
    if (++slab * kSlab >= block_.rows.count) slab = 0, ++panel;
    if (slab == 0 && is_last_panel) panel = 0, ++step;
    if (step == steps_) return {};
    if (panel == 0 || IsReadInPlace(step, slab)) return LinePrefetcher(A(step, slab));
    const Slab packed = SlabAt(step, slab);
    return LinePrefetcher({packed.first, packed.stride, kSlab, Lanes(step), Dtype::kFloat32});
  }

  // A float32 result is summed in place. A bfloat16 one is summed in scratch, and rounded once.
  Target TargetAt(int64_t step, int64_t row, int64_t column) const {
    const int64_t at = row * p_.n + column;
    if (p_.c_dtype == Dtype::kFloat32) {
      float* c = static_cast<float*>(p_.c) + at;
      return {step > 0 || p_.accumulate ? c : nullptr, p_.n, c, nullptr, p_.n, false};
    }
    const int64_t stride = block_.columns.count;
    float* sums = sums_ + (row - block_.rows.first) * stride + column - block_.columns.first;
    const float* earlier = step > 0 ? sums : nullptr;
    if (step + 1 < steps_) return {earlier, stride, sums, nullptr, stride, false};
    return {earlier, stride, nullptr, static_cast<Bfloat16*>(p_.c) + at, p_.n, p_.accumulate};
  }

  void MultiplySlab(int64_t step, Span rows, int slab, int panel, InStrips strips) {
    const Span columns = Within(block_.columns, panel, panel_width_);
    const int depth = Lanes(step);
    const Slab left = SlabAt(step, slab);
    for (int row = 0; row < rows.count; row += kBlockRows) {
      const Slab a{left.first + row * left.stride, left.stride};
      for (int column = 0; column < columns.count; column += kStrip) {
        const int width = std::min(kStrip, columns.count - column);
        const auto sum = width <= kLanes       ? SumBlock<Lane, 1>
                         : width <= 2 * kLanes ? SumBlock<Lane, 2>
                                               : SumBlock<Lane, kBlockVectors>;
        sum(depth, a, strips(0, column), TargetAt(step, rows.first + row, columns.first + column),
            std::min(kBlockRows, rows.count - row), width, ahead_);
      }
    }
  }

  const Matmul& p_;
  const Block& block_;
  const int depth_;  // Of a step, in elements.
  const int64_t steps_;
  const int panel_width_;
  float *const rows_, *const panel_, *const sums_;
  Ahead ahead_;
};

}  // namespace matmul

template <class Narrow>
void MultiplyBlockOfResult(const Matmul& p, const Block& block, float* scratch) {
  if (p.dtype == Dtype::kFloat32) return matmul::Task<Floats, false>(p, block, scratch).Run();
  matmul::Task<Narrow, true>(p, block, scratch).Run();
}
