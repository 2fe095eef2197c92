// Matmuls of bfloat16 with AVX512-BF16. Included by isa_avx512.cc.
//
// A lane holds two neighbours along the summed axis, and one instruction multiplies both and adds
// them in float32. Such lanes are not numbers, so nothing here may do arithmetic on them.

// Neighbours in a row are pairs as they lie. An odd row ends with a zero.
struct PairsAcross {
  Rows<const Bfloat16> from;
  INLINE Vec operator()(int row, int pair) const {
    const Bfloat16* first = from.first + row * from.stride + 2 * pair;
    if (from.width - 2 * pair >= 2 * kLanes) return LoadAs<Vec>(first);
    Vec padded{};
    std::memcpy(&padded, first, (from.width - 2 * pair) * sizeof(Bfloat16));
    return padded;
  }
};

struct Pairs {
  static constexpr int kPerLane = 2;

  // In assembly, so that the rest of this file is not compiled for a CPU that has it.
  static INLINE Vec MultiplyAdd(const float* left, Vec right, Vec sum) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(Ints{} + LoadAs<int32_t>(left)), "v"(right));
    return sum;
  }

  static void PackAcross(Rows<const Bfloat16> from, float* to) {
    for (int row = 0; row < from.count; ++row) {
      for (int pair = 0; 2 * pair < from.width; pair += kLanes) {
        Store(to + Packed(row, pair), PairsAcross{from}(row, pair));
      }
    }
  }

  static void PackDown(Rows<const Bfloat16> from, float* to) {
    for (int row = 0; row < from.count; row += 2) {
      for (int i = 0; i < from.width; i += kLanes) {
        const Bfloat16* at = from.first + row * from.stride + i;
        const Vec second =
            row + 1 < from.count ? LoadFirst(at + from.stride, from.width - i) : Vec{};
        Store(to + Packed(row / 2, i),
              (Vec)((Bits)LoadFirst(at, from.width - i) >> 16 | (Bits)second));
      }
    }
  }

  static void PackAcrossAsDown(Rows<const Bfloat16> from, float* to) {
    StoreTransposed(from.count, CeilDiv(from.width, 2), PairsAcross{from}, to);
  }

  static const float* Across(const float* tile, int rows, float* spare) {
    for (int row = 0; row < rows; ++row) {
      UNROLL for (int i = 0; i < kTile; i += 2 * kLanes) {
        const float* at = tile + row * kTile + i;
        Store(spare + row * kTile + i / 2, Round(Load(at), Load(at + kLanes)));
      }
    }
    return spare;
  }

  static const float* Down(const float* tile, int rows, float* spare) {
    for (int row = 0; row < rows; row += 2) {
      UNROLL for (int i = 0; i < kTile; i += kLanes) {
        const float* at = tile + row * kTile + i;
        const Vec first = Load(at), second = row + 1 < rows ? Load(at + kTile) : Vec{};
        Store(spare + row / 2 * kTile + i,
              Round(Zip<0>(first, second, Lanes{}), Zip<kLanes / 2>(first, second, Lanes{})));
      }
    }
    return spare;
  }

  // The floats of `first` and then of `second`, each rounded to the nearest bfloat16.
  static INLINE Vec Round(Vec first, Vec second) {
    Vec pairs;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(first), "v"(second));
    return pairs;
  }
};
