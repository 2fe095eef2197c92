// The row-wise kernels. Included by each isa_*.cc.
namespace rowwise {

// One row of an array, a vector at a time. Lanes past its end load as zero, and are not stored.
template <class T>
struct Line {
  T* first;
  int width;

  INLINE Vec operator[](int i) const { return LoadFirst(first + i, width - i); }
  INLINE void Set(int i, Vec x) const { StoreFirst(first + i, x, width - i); }
};

template <class T>
INLINE Line<T> LineOf(const void* array, int64_t row, int64_t width) {
  return {(T*)array + row * width, static_cast<int>(width)};
}

template <class T>
INLINE float InverseRms(Line<const T> x, float epsilon) {
  Vec squares{};
  for (int i = 0; i < x.width; i += kLanes) squares += x[i] * x[i];
  return 1 / std::sqrt(Sum(squares) / x.width + epsilon);
}

template <class T>
void Run(const RmsNorm& p, int width, Span rows) {
  const Line<const float> scale{p.scale, width};
  for (int64_t row = rows.first; row < rows.first + rows.count; ++row) {
    const auto x = LineOf<const T>(p.x, row, width);
    const auto y = LineOf<T>(p.y, row, width);
    const float inverse = InverseRms(x, p.epsilon);
    for (int i = 0; i < width; i += kLanes) y.Set(i, x[i] * inverse * scale[i]);
  }
}

template <class T>
void Run(const RmsNormGradient& p, int width, Span rows) {
  const Line<const float> scale{p.scale, width};
  const auto d_scale = LineOf<float>(p.d_scale, rows.first / RowsOfTask(width), width);
  std::fill_n(d_scale.first, width, 0.f);
  for (int64_t row = rows.first; row < rows.first + rows.count; ++row) {
    const auto x = LineOf<const T>(p.x, row, width), d_y = LineOf<const T>(p.d_y, row, width);
    const auto d_x = LineOf<T>(p.d_x, row, width);
    const float inverse = InverseRms(x, p.epsilon);
    Vec dots{};
    for (int i = 0; i < width; i += kLanes) dots += d_y[i] * scale[i] * x[i];
    const float along = Sum(dots) * inverse / width;  // The gradient's part along the normed row.
    for (int i = 0; i < width; i += kLanes) {
      const Vec normed = x[i] * inverse;
      d_scale.Set(i, d_scale[i] + d_y[i] * normed);
      d_x.Set(i, (d_y[i] * scale[i] - normed * along) * inverse);
    }
  }
}

// From e^-|x|, which cannot overflow.
INLINE Vec Sigmoid(Vec x) {
  const Vec small = Exp(x > 0 ? -x : x);
  return (x > 0 ? Splat(1) : small) / (1 + small);
}

template <class T>
void Run(const Swiglu& p, int width, Span rows) {
  for (int64_t row = rows.first; row < rows.first + rows.count; ++row) {
    const auto gate = LineOf<const T>(p.gate, row, width), up = LineOf<const T>(p.up, row, width);
    const auto y = LineOf<T>(p.y, row, width);
    for (int i = 0; i < width; i += kLanes) y.Set(i, gate[i] * Sigmoid(gate[i]) * up[i]);
  }
}

template <class T>
void Run(const SwigluGradient& p, int width, Span rows) {
  for (int64_t row = rows.first; row < rows.first + rows.count; ++row) {
    const auto gates = LineOf<const T>(p.gate, row, width), ups = LineOf<const T>(p.up, row, width);
    const auto d_y = LineOf<const T>(p.d_y, row, width);
    const auto d_gate = LineOf<T>(p.d_gate, row, width), d_up = LineOf<T>(p.d_up, row, width);
    for (int i = 0; i < width; i += kLanes) {
      const Vec gate = gates[i], up = ups[i], sigmoid = Sigmoid(gate), shared = d_y[i] * sigmoid;
      d_gate.Set(i, shared * up * (1 + gate * (1 - sigmoid)));
      d_up.Set(i, shared * gate);
    }
  }
}

template <class T>
void Run(const WeightedSwiglu& p, int width, Span rows) {
  for (int64_t row = rows.first; row < rows.first + rows.count; ++row) {
    const auto gate = LineOf<const T>(p.gate, row, width), up = LineOf<const T>(p.up, row, width);
    const auto y = LineOf<T>(p.y, row, width);
    const float weight = p.weights[row];
    for (int i = 0; i < width; i += kLanes) y.Set(i, gate[i] * Sigmoid(gate[i]) * up[i] * weight);
  }
}

template <class T>
void Run(const WeightedSwigluGradient& p, int width, Span rows) {
  for (int64_t row = rows.first; row < rows.first + rows.count; ++row) {
    const auto gates = LineOf<const T>(p.gate, row, width), ups = LineOf<const T>(p.up, row, width);
    const auto d_y = LineOf<const T>(p.d_y, row, width);
    const auto d_gate = LineOf<T>(p.d_gate, row, width), d_up = LineOf<T>(p.d_up, row, width);
    const float weight = p.weights[row];
    Vec d_weight{};
    for (int i = 0; i < width; i += kLanes) {
      const Vec gate = gates[i], up = ups[i], sigmoid = Sigmoid(gate), shared = d_y[i] * sigmoid;
      d_weight += shared * gate * up;
      d_gate.Set(i, shared * weight * up * (1 + gate * (1 - sigmoid)));
      d_up.Set(i, shared * weight * gate);
    }
    p.d_weights[row] = Sum(d_weight);
  }
}

template <class T>
void Run(const SumOfRows& p, int width, Span rows) {
  for (int64_t row = rows.first; row < rows.first + rows.count; ++row) {
    const int32_t* const indices = p.indices + row * p.terms;
    const int32_t* const next = indices + (row + 1 < rows.first + rows.count ? p.terms : 0);
    const auto y = LineOf<T>(p.y, row, width);
    const auto has = [&](int32_t index) { return 0 <= index && index < p.rows_of_x; };
    for (int i = 0; i < width; i += kLanes) {
      Vec sum{};
      for (int term = 0; term < p.terms; ++term) {
        if (has(next[term])) __builtin_prefetch(LineOf<const T>(p.x, next[term], width).first + i);
        if (has(indices[term])) sum += LineOf<const T>(p.x, indices[term], width)[i];
      }
      y.Set(i, sum);
    }
  }
}

template <class T>
void Run(const SumOfSquares& p, int width, Span rows) {
  constexpr int kRun = 64 * kLanes;  // Small terms would be lost on one large sum.
  const Line<const T> x{LineOf<const T>(p.x, rows.first, width).first, rows.count * width};
  double total = 0;
  for (int start = 0; start < x.width; start += kRun) {
    Vec sum{};
    for (int i = start; i < std::min(x.width, start + kRun); i += kLanes) sum += x[i] * x[i];
    total += Sum(sum);
  }
  p.sums[rows.first / RowsOfTask(width)] = total;
}

template <class T>
void Run(const Rotation& p, int width, Span rows) {
  const int half = p.size / 2, halves = width / half;
  for (int64_t row = rows.first; row < rows.first + rows.count; ++row) {
    const auto cos = LineOf<const float>(p.cos, row, half);
    const auto sin = LineOf<const float>(p.sin, row, half);
    for (int64_t at = row * halves; at < (row + 1) * halves; at += 2) {
      const auto first = LineOf<const T>(p.x, at, half),
                 second = LineOf<const T>(p.x, at + 1, half);
      for (int i = 0; i < half; i += kLanes) {
        const Vec u = first[i], w = second[i];
        LineOf<T>(p.y, at, half).Set(i, u * cos[i] - w * sin[i]);
        LineOf<T>(p.y, at + 1, half).Set(i, w * cos[i] + u * sin[i]);
      }
    }
  }
}

// A vector of a row's logits, with -inf past its end.
INLINE Vec Logits(Line<const float> logits, int i) {
  if (i + kLanes <= logits.width) return Load(logits.first + i);
  return Iota(Lanes{}) + i < logits.width ? logits[i] : Splat(-INFINITY);
}

INLINE float LogSumExp(Line<const float> logits) {
  Vec lanes = Splat(-INFINITY);
  for (int i = 0; i < logits.width; i += kLanes) lanes = Max(lanes, Logits(logits, i));
  float max = lanes[0];
  for (int lane = 1; lane < kLanes; ++lane) max = std::max(max, lanes[lane]);
  // In runs, as thousands of small terms would be lost on one large sum.
  constexpr int kRun = 64 * kLanes;
  double total = 0;
  for (int start = 0; start < logits.width; start += kRun) {
    Vec sum{};
    for (int i = start; i < std::min(logits.width, start + kRun); i += kLanes) {
      sum += Exp(Logits(logits, i) - max);
    }
    total += Sum(sum);
  }
  return max + std::log(total);
}

template <class T>
void Run(const CrossEntropy& p, int width, Span rows) {
  for (int64_t row = rows.first; row < rows.first + rows.count; ++row) {
    const auto logits = LineOf<const float>(p.logits, row, width);
    const auto d_logits = LineOf<T>(p.d_logits, row, width);
    const int32_t target = p.targets[row];
    const float weight = p.weights[row], logsumexp = LogSumExp(logits);
    p.logsumexp[row] = logsumexp;
    p.target_logits[row] = 0 <= target && target < width ? logits.first[target] : 0;
    if (weight == 0) {
      std::fill_n(d_logits.first, width, T{});
      continue;
    }
    const float factor = 1 + 2 * *p.z * logsumexp;
    for (int i = 0; i < width; i += kLanes) {
      const Vec scaled = Exp(Logits(logits, i) - logsumexp) * factor;
      d_logits.Set(i, (Iota(Lanes{}) + i == target ? scaled - 1 : scaled) * weight);
    }
  }
}

}  // namespace rowwise

template <size_t kKind = 0>
void RunRowwise(const Rowwise& p, Span rows) {
  if (const auto* arrays = std::get_if<kKind>(&p.arrays)) {
    p.dtype == Dtype::kFloat32 ? rowwise::Run<float>(*arrays, p.width, rows)
                               : rowwise::Run<Bfloat16>(*arrays, p.width, rows);
  } else if constexpr (kKind + 1 < std::variant_size_v<decltype(p.arrays)>) {
    RunRowwise<kKind + 1>(p, rows);
  }
}
