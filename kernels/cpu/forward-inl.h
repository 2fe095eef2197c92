// The forward pass of one task. Included by each isa_*.cc.
//
// Scores are held as [key][query], so that the softmax works down columns and never across lanes.

// One tile of queries of one head, and its running softmax.
struct Panel {
  int64_t tile, head;
  Span span;
  float* queries;  // Transposed.
  float* out;      // Transposed, not yet divided by `sum`.
  alignas(64) float max[kTile];
  alignas(64) float sum[kTile];
};

void MaskScores(Span keys, const int32_t* mask, int32_t first_position, int columns,
                float* scores) {
  for (int key = 0; key < keys.count; ++key) {
    const int32_t index = static_cast<int32_t>(keys.first) + key;
    for (int column = 0; column < columns; column += kLanes) {
      const Ints position = Iota(Lanes{}) + (first_position + column);
      float* at = scores + key * kTile + column;
      Store(at, (position >= index) & (position < mask[index]) ? Load(at) : Splat(kMasked));
    }
  }
}

// Turns kN vectors of columns into unnormalised probabilities. `factors` gets what the earlier
// output must be multiplied by, now that the maximum may have risen.
template <int kN>
INLINE void SoftmaxColumns(int keys, int column, float* scores, Panel& panel, float* factors) {
  Vec max[kN], sum[kN];
  UNROLL for (int n = 0; n < kN; ++n) max[n] = Load(panel.max + column + n * kLanes),
                                      sum[n] = Vec{};
  for (int key = 0; key < keys; ++key) {
    UNROLL for (int n = 0; n < kN; ++n) {
      max[n] = Max(max[n], Load(scores + key * kTile + column + n * kLanes));
    }
  }
  for (int key = 0; key < keys; ++key) {
    UNROLL for (int n = 0; n < kN; ++n) {
      float* at = scores + key * kTile + column + n * kLanes;
      const Vec probability = Exp(Load(at) - max[n]);
      sum[n] += probability;
      Store(at, probability);
    }
  }
  UNROLL for (int n = 0; n < kN; ++n) {
    const int at = column + n * kLanes;
    const Vec factor = Exp(Load(panel.max + at) - max[n]);
    Store(factors + at, factor);
    Store(panel.max + at, max[n]);
    Store(panel.sum + at, Load(panel.sum + at) * factor + sum[n]);
  }
}

void Softmax(int keys, float* scores, Panel& panel, float* factors) {
  int column = 0;
  for (; column + kBlockVectors * kLanes <= panel.span.count; column += kBlockVectors * kLanes) {
    SoftmaxColumns<kBlockVectors>(keys, column, scores, panel, factors);
  }
  for (; column < panel.span.count; column += kLanes) {
    SoftmaxColumns<1>(keys, column, scores, panel, factors);
  }
}

template <class T, class Lane>
void StartPanel(const Problem& p, const Task& task, int64_t index, float* scratch, Panel& panel) {
  const int block_size = p.chunks() * kTileSize;
  panel.tile = index / p.group();
  panel.head = task.kv_head * p.group() + index % p.group();
  panel.span = TileSpan(panel.tile, p.queries);
  panel.queries = scratch;
  panel.out = scratch + block_size;
  Lane::PackAcrossAsDown(QueryRows<const T>(p, p.q, task.row, panel.span, panel.head),
                         panel.queries);
  std::fill_n(panel.out, RoundUpToLanes(p.head_size) * kTile, 0.f);
  // Finite, so that a query which has seen no key yet gets exp(-inf) and not exp(-inf + inf).
  std::fill_n(panel.max, kTile, std::numeric_limits<float>::lowest());
  std::fill_n(panel.sum, kTile, 0.f);
}

template <class T>
void FinishPanel(const Problem& p, const ForwardArrays& arrays, int64_t row, const Panel& panel) {
  for (int column = 0; column < panel.span.count; column += kLanes) {
    const Vec inverse = 1.f / Load(panel.sum + column);
    for (int element = 0; element < p.head_size; ++element) {
      float* at = panel.out + element * kTile + column;
      Store(at, Load(at) * inverse);
    }
  }
  UnpackTransposed(panel.out, QueryRows<T>(p, arrays.out, row, panel.span, panel.head));
  float* logsumexp = arrays.logsumexp + p.StatisticIndex(row, panel.span.first, panel.head);
  for (int i = 0; i < panel.span.count; ++i) logsumexp[i] = panel.max[i] + std::log(panel.sum[i]);
}

template <class T, class Lane>
void ForwardAs(const Problem& p, const Schedule& schedule, const ForwardArrays& arrays,
               const Task& task, float* scratch) {
  const int size = p.head_size, block_size = p.chunks() * kTileSize;
  float* const scores = scratch;
  float* const keys = scores + kTileSize;
  float* const values = keys + block_size;
  alignas(64) float factors[kTile];
  Prefetcher ahead;

  Panel panels[2 * kMaxBlock];
  const int count = task.end - task.begin;
  for (int i = 0; i < count; ++i) {
    StartPanel<T, Lane>(p, task, task.begin + i, values + (1 + 2 * i) * block_size, panels[i]);
  }
  const int64_t last_key_tile = schedule.LastKeyTile(task.row, (task.end - 1) / p.group());
  for (int64_t key_tile = 0; key_tile <= last_key_tile; ++key_tile) {
    const Span span = TileSpan(key_tile, p.keys);
    bool packed = false;
    for (int i = 0; i < count; ++i) {
      Panel& panel = panels[i];
      const TileKind kind = schedule.Kind(task.row, panel.tile, key_tile);
      if (kind == TileKind::kEmpty) continue;
      if (!std::exchange(packed, true)) {
        Lane::PackAcross(KeyRows<const T>(p, p.k, task.row, span, task.kv_head), keys);
        Lane::PackDown(KeyRows<const T>(p, p.v, task.row, span, task.kv_head), values);
        ahead.Clear();
        if (key_tile < last_key_tile) {
          const Span next = TileSpan(key_tile + 1, p.keys);
          for (const void* x : {p.k, p.v})
            ahead.Add(KeyRows<const T>(p, x, task.row, next, task.kv_head));
        }
      }
      Dots<Lane>(ahead, span.count, panel.span.count, size, keys, panel.queries, scores);
      Scale(span.count, p.scale, scores);
      if (kind == TileKind::kPartial) {
        MaskScores(span, p.mask + task.row * p.keys, p.offset[task.row] + panel.span.first,
                   panel.span.count, scores);
      }
      Softmax(span.count, scores, panel, factors);
      AddWeighted<kRescaleAdd, Lane>(ahead, panel.span.count, span.count, size, values,
                                     Lane::Down(scores, span.count, scores), panel.out, factors);
    }
  }
  for (int i = 0; i < count; ++i) FinishPanel<T>(p, arrays, task.row, panels[i]);
}

template <class Narrow>
void Forward(const Problem& p, const Schedule& schedule, const ForwardArrays& arrays,
             const Task& task, float* scratch) {
  (p.dtype == Dtype::kFloat32 ? ForwardAs<float, Floats>
                              : ForwardAs<Bfloat16, Narrow>)(p, schedule, arrays, task, scratch);
}
