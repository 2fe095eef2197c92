// A few rows of x times a panel of weights, which are read where they lie and in their own type.
// Included by each isa_*.cc.
//
// Every output is one chain of multiply-adds, in the order of the inputs. So its bits do not depend
// on the other rows, on the layout of the weights, or on how the work is cut up.
namespace decoding {

using namespace decode;

constexpr int kLine = 64;   // Bytes in a cache line.
constexpr int kDepth = 64;  // The rows of a panel that are multiplied at a time: 16 KB as floats.
constexpr int kStride = 4;  // Rows between two rounds of prefetching.

// GCC 12 would widen each half of a vector on its own, and bytes one by one.
template <class T>
INLINE Vec Widen(const T* from) {
  if constexpr (sizeof(T) == 4) {
    return Load(from);
  } else {
    typedef int8_t Bytes __attribute__((vector_size(kLanes)));
#ifdef __x86_64__
    if constexpr (kLanes >= 8) {
      typedef char Source[kLanes * sizeof(T)];
      std::conditional_t<sizeof(T) == 2, Bits, Ints> wide;
      if constexpr (sizeof(T) == 2) {
        asm("vpmovzxwd %1, %0" : "=v"(wide) : "m"(*(const Source*)from));
        return (Vec)(wide << 16);
      } else {
        asm("vpmovsxbd %1, %0" : "=v"(wide) : "m"(*(const Source*)from));
        return __builtin_convertvector(wide, Vec);
      }
    }
#endif
    if constexpr (sizeof(T) == 2) return Load((const Bfloat16*)from);
    return __builtin_convertvector(__builtin_convertvector(LoadAs<Bytes>(from), Ints), Vec);
  }
}

// Prefetches rows of bytes at an even pace, so that memory is busy while the multipliers are.
// It may run past the end of an array, which a prefetch is allowed to do.
class Stream {
 public:
  static constexpr int kWholeLine = 256;  // The unit of a pace.

  Stream() = default;
  Stream(const void* array, int64_t offset, int64_t row_bytes = int64_t{1} << 40,
         int64_t stride = 0)
      : next_((uintptr_t)array + offset),
        row_end_(next_ + row_bytes),
        row_bytes_(row_bytes),
        stride_(stride) {}

  // Spreads so many bytes over so many calls of Advance().
  INLINE void Pace(int64_t bytes, int calls) {
    pace_ = next_ ? (static_cast<int>(bytes) * (kWholeLine / kLine) + calls - 1) / calls : 0;
  }

  INLINE void Advance() {
    for (owed_ += pace_; owed_ > 0; owed_ -= kWholeLine) {
      // The rows of a layer in a stack often fall into the same sets of L1, and would evict each
      // other there before they are read. So those are fetched only as far as L2.
      if (stride_ > 4 * row_bytes_) {
        __builtin_prefetch((const void*)next_, 0, 2);
      } else {
        __builtin_prefetch((const void*)next_);
      }
      if ((next_ += kLine) >= row_end_) {
        row_end_ += stride_;
        next_ = row_end_ - row_bytes_;
      }
    }
  }

 private:
  uintptr_t next_ = 0, row_end_ = 0;
  int64_t row_bytes_ = 0, stride_ = 0;
  int pace_ = 0, owed_ = 0;
};

// Rows of an array, `stride` elements apart.
template <class T>
struct Strided {
  T* first;
  int64_t stride;
  T* Row(int64_t row) const { return first + row * stride; }
  Strided From(int64_t row, int64_t column) const { return {Row(row) + column, stride}; }
};

// The vectors across a block of sums with so many rows: as many as the registers hold.
constexpr int VectorsFor(int rows, int most = kPanel / kLanes) {
  return rows * most <= kBlockRows * kBlockVectors ? most : VectorsFor(rows, most / 2);
}

// Calls `function` with std::integral_constant<int, rows>, for rows from 1 to kBlockRows.
template <int kRows = kBlockRows, class Function>
INLINE void WithRows(int rows, Function function) {
  if (rows == kRows) return function(std::integral_constant<int, kRows>{});
  if constexpr (kRows > 1) WithRows<kRows - 1>(rows, function);
}

// sums[kRows][kPanel] += x[kRows][depth] w[depth][kPanel], from 0 if `fresh`. With kKeep, it also
// leaves w in `kept`, as floats.
template <int kRows, bool kKeep, class T>
__attribute__((noinline)) void AddBlock(Strided<const float> x, Strided<const T> w, int depth,
                                        Strided<float> sums, bool fresh, float* kept,
                                        Stream& stream, int bytes_to_fetch) {
  constexpr int kVectors = VectorsFor(kRows), kWidth = kVectors * kLanes;
  Stream ahead = stream;
  ahead.Pace(bytes_to_fetch, kPanel / kWidth * ((depth + kStride - 1) / kStride));
  for (int column = 0; column < kPanel; column += kWidth) {
    Vec sum[kRows][kVectors];
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        sum[r][v] = fresh ? Vec{} : Load(sums.Row(r) + column + v * kLanes);
      }
    }
    const T* row = w.first + column;
    _Pragma("GCC unroll 1") for (int i = 0; i < depth; ++i, row += w.stride) {
      if (i % kStride == 0) ahead.Advance();
      if constexpr (kRows < kVectors) {  // Whichever side is shorter stays in registers.
        Vec input[kRows];
        UNROLL for (int r = 0; r < kRows; ++r) input[r] = Splat(x.Row(r)[i]);
        UNROLL for (int v = 0; v < kVectors; ++v) {
          const Vec weight = Widen(row + v * kLanes);
          UNROLL for (int r = 0; r < kRows; ++r) sum[r][v] += input[r] * weight;
        }
      } else {
        Vec weight[kVectors];
        UNROLL for (int v = 0; v < kVectors; ++v) {
          weight[v] = Widen(row + v * kLanes);
          if constexpr (kKeep) Store(kept + i * kPanel + column + v * kLanes, weight[v]);
        }
        UNROLL for (int r = 0; r < kRows; ++r) {
          const Vec input = Splat(x.Row(r)[i]);
          UNROLL for (int v = 0; v < kVectors; ++v) sum[r][v] += input * weight[v];
        }
      }
    }
    UNROLL for (int r = 0; r < kRows; ++r) {
      UNROLL for (int v = 0; v < kVectors; ++v) Store(sums.Row(r) + column + v * kLanes, sum[r][v]);
    }
  }
  stream = ahead;
}

// The scratch that AddPanel needs, in floats.
constexpr int kPanelScratch = 2 * kDepth * kPanel;

// sums[rows][kPanel] += x[rows][depth] w[depth][width], from 0 if `fresh`. `depth` is at most
// kDepth. Meanwhile it prefetches as many bytes from `ahead` as it reads of w.
template <class T>
void AddPanel(Strided<const float> x, int rows, Strided<const T> w, int depth, int width,
              Strided<float> sums, bool fresh, Stream& ahead, float* scratch) {
  const int bytes = depth * width * sizeof(T);
  if (width < kPanel) {
    T* const padded = (T*)(scratch + kDepth * kPanel);
    std::memset((void*)padded, 0, depth * kPanel * sizeof(T));
    for (int i = 0; i < depth; ++i) std::memcpy(padded + i * kPanel, w.Row(i), width * sizeof(T));
    w = {padded, kPanel};
  }
  if (rows <= kBlockRows) {
    return WithRows(rows, [&](auto count) {
      AddBlock<count(), false>(x, w, depth, sums, fresh, nullptr, ahead, bytes);
    });
  }
  // The first block widens the weights, and the others find them in L1.
  static_assert(kBlockRows >= VectorsFor(kBlockRows));
  const int share = bytes / rows + 1;
  AddBlock<kBlockRows, true>(x, w, depth, sums, fresh, scratch, ahead, kBlockRows * share);
  for (int row = kBlockRows, left = rows - row; left; left = rows - row) {
    const int block = left <= kBlockRows ? left : left < 2 * kBlockRows ? left / 2 : kBlockRows;
    WithRows(block, [&](auto count) {
      AddBlock<count(), false, float>(x.From(row, 0), {scratch, kPanel}, depth, sums.From(row, 0),
                                      fresh, nullptr, ahead, block * share);
    });
    row += block;
  }
}

}  // namespace decoding
