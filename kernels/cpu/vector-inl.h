// Vectors of kLanes floats, on the compiler's vector extensions. Included by each isa_*.cc.

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

struct Bfloat16 {
  uint16_t bits;
};

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

INLINE int RoundUpToLanes(int n) { return (n + kLanes - 1) / kLanes * kLanes; }

// A value at any address, in memory of any type. With memcpy, GCC passes vectors through the stack.
template <class T>
struct __attribute__((packed, may_alias)) Unaligned {
  T value;
};

template <class To>
INLINE To LoadAs(const void* from) {
  return static_cast<const Unaligned<To>*>(from)->value;
}

INLINE Vec Splat(float x) { return x - Vec{}; }

// b if either is NaN.
INLINE Vec Max(Vec a, Vec b) {
#ifdef __x86_64__
  if constexpr (kLanes >= 8) {  // GCC would compare and blend if one of them is a constant.
    Vec greater;
    asm("vmaxps %2, %1, %0" : "=v"(greater) : "v"(a), "v"(b));
    return greater;
  }
#endif
  return a > b ? a : b;
}

INLINE Vec Load(const float* from) { return LoadAs<Vec>(from); }
INLINE Vec Load(const Bfloat16* from) {
  return (Vec)(__builtin_convertvector(LoadAs<Halves>(from), Bits) << 16);
}

INLINE void Store(float* to, Vec x) { reinterpret_cast<Unaligned<Vec>*>(to)->value = x; }
INLINE void Store(Bfloat16* to, Vec x) {
  const Bits bits = (Bits)x;
  const Bits nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  const Halves halves = __builtin_convertvector(x == x ? nearest_even : Bits{} + 0x7fc0, Halves);
  __builtin_memcpy(to, &halves, sizeof halves);
}

// These two touch only the first `count` elements; the other lanes load as zero.
template <class T>
INLINE Vec LoadFirst(const T* from, int count) {
  if (__builtin_expect(count >= kLanes, true)) return Load(from);
  T padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return Load(padded);
}

template <class T>
INLINE void StoreFirst(T* to, Vec x, int count) {
  if (__builtin_expect(count >= kLanes, true)) return Store(to, x);
  T padded[kLanes];
  Store(padded, x);
  std::memcpy(to, padded, count * sizeof(T));
}

// Lane i of the result is lane kIndex[i] of a followed by b.
template <int... kIndex>
INLINE Vec Shuffle(Vec a, Vec b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kIndex...);
#else
  return __builtin_shuffle(a, b, Ints{kIndex...});
#endif
}

using Lanes = std::make_integer_sequence<int, kLanes>;

template <int... kLane>
INLINE Ints Iota(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}

// Interleaves a and b from lane kStart on.
template <int kStart, int... kLane>
INLINE Vec Zip(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
  return Shuffle<(kStart + kLane / 2 + kLane % 2 * kLanes)...>(a, b);
}

INLINE float Sum(Vec x) {
  UNROLL for (int width = kLanes; width > 1; width /= 2) {
    x = Zip<0>(x, x, Lanes{}) + Zip<kLanes / 2>(x, x, Lanes{});
  }
  return x[0];
}

// e^x for x up to a little over 0, to about 2e-7. Exactly 0 below -88, so also for a masked score.
INLINE Vec Exp(Vec x) {
  const Vec t = Max(Splat(-127.f), x * 1.44269504f);  // In this order NaN stays NaN.
  // Adding 1.5 * 2^23 rounds t to a whole n and leaves n + 127 in the low bits: the exponent of
  // 2^n.
  constexpr float kRound = 12582912.f + 127.f;
  const Vec shifted = t + kRound;
  const Vec f = t - (shifted - kRound);
  // A minimax fit of 2^f on [-1/2, 1/2], with 2^0 exact.
  Vec p = f * 0.00132647291f + 0.00967151264f;
  p = p * f + 0.0555073374f;
  p = p * f + 0.240222421f;
  p = p * f + 0.693146978f;
  p = p * f + 1.f;
  return p * (Vec)((Bits)shifted << 23);
}

// tanh(x), to a relative 4e-7. NaN stays NaN.
INLINE Vec Tanh(Vec x) {
  x = -Max(Splat(-9.f), -Max(Splat(-9.f), x));  // Beyond 9, tanh rounds to 1.
  // A minimax fit of tanh(x) / x on [0, 9], by a ratio of two polynomials in x^2.
  const Vec square = x * x;
  Vec above = square * 1.34198253e-8f + 2.0661264e-5f;
  Vec below = square * 7.80473044e-7f + 3.29103845e-4f;
  above = above * square + 3.49899614e-3f, below = below * square + 2.58902069e-2f;
  above = above * square + 0.133839801f, below = below * square + 0.46717301f;
  above = above * square + 1.f, below = below * square + 1.f;
  return x * above / below;
}
