// One task of attention's forward pass. Included by each isa_*.cc.
//
// Scores are held as [key][query], so that the softmax works down columns and never across lanes.

// One tile of queries of one head, and its running softmax.
struct Panel {
  int64_t tile, head, last_key_tile;
  bool started;
  Span span;
  float* queries;  // Transposed.
  float* out;      // Not yet divided by `sum`.
  alignas(64) float max[kTile];
  alignas(64) float sum[kTile];
  alignas(64) int32_t floors[kTile];  // With a window.
};

// What decides which pairs of a part are visible, from its first query and first key on.
struct Visibility {
  int32_t first_position, first_key;
  const int32_t *mask, *depths, *floors;

  Visibility FromQuery(int query) const {
    return {first_position + query, first_key, mask, depths, floors + query};
  }
};

// Turns kN vectors of columns from dots into unnormalised probabilities, and updates their running
// `max` and `sum`. `factors` gets what the earlier output must be multiplied by, now that the
// maximum may have risen.
template <TileKind kKind, int kN>
INLINE void SoftmaxColumns(int keys, float unit, Visibility seen, float* scores, float* running_max,
                           float* running_sum, float* factors) {
  Vec max[kN], sum[kN];
  UNROLL for (int n = 0; n < kN; ++n) max[n] = Load(running_max + n * kLanes), sum[n] = Vec{};
  for (int key = 0; key < keys; ++key) {
    UNROLL for (int n = 0; n < kN; ++n) {
      float* at = scores + key * kTile + n * kLanes;
      Vec score = Scaled(Load(at), unit);
      if (kKind != TileKind::kFull) {
        Queries queries{Iota(Lanes{}) + (seen.first_position + n * kLanes)};
        Keys one{Ints{} + (seen.first_key + key), Ints{} + seen.mask[key]};
        if (kKind == TileKind::kWindowed) {
          queries.floor = LoadAs<Ints>(seen.floors + n * kLanes);
          one.depth = Ints{} + seen.depths[key];
        }
        score = Masked<kKind>(score, queries, one);
      }
      max[n] = Max(max[n], score);
      Store(at, score);
    }
  }
  for (int key = 0; key < keys; ++key) {
    UNROLL for (int n = 0; n < kN; ++n) {
      float* at = scores + key * kTile + n * kLanes;
      const Vec probability = Exp(Load(at) - max[n]);
      sum[n] += probability;
      Store(at, probability);
    }
  }
  UNROLL for (int n = 0; n < kN; ++n) {
    const int at = n * kLanes;
    const Vec factor = Exp(Load(running_max + at) - max[n]);
    Store(factors + at, factor);
    Store(running_max + at, max[n]);
    Store(running_sum + at, Load(running_sum + at) * factor + sum[n]);
  }
}

// The columns of a part from `done` on: kN vectors at a time, then the rest in fewer.
template <TileKind kKind, int kN = 4>
void Softmax(Part part, int done, float unit, Visibility seen, float* scores, Panel& panel,
             float* factors) {
  for (; RoundUpToLanes(part.queries) - done >= kN * kLanes; done += kN * kLanes) {
    const int query = part.first_query + done;
    SoftmaxColumns<kKind, kN>(part.keys, unit, seen.FromQuery(done), scores + done,
                              panel.max + query, panel.sum + query, factors + done);
  }
  if constexpr (kN > 1) {
    if (done < part.queries) {
      Softmax<kKind, kN / 2>(part, done, unit, seen, scores, panel, factors);
    }
  }
}

void PlacePanel(const Problem& p, const Schedule& schedule, const Task& task, int64_t index,
                float* scratch, Panel& panel) {
  panel.tile = index / p.group();
  panel.head = task.kv_head * p.group() + index % p.group();
  panel.last_key_tile = schedule.LastKeyTile(task.row, panel.tile);
  panel.started = false;
  panel.span = TileSpan(panel.tile, p.queries);
  panel.queries = scratch;
  panel.out = scratch + p.chunks() * kTileSize;
}

template <class T, class Lane>
void StartPanel(const Problem& p, int64_t row, Panel& panel) {
  panel.started = true;
  Lane::PackAcrossAsDown(QueryRows<const T>(p, p.q, row, panel.span, panel.head), panel.queries);
  std::fill_n(panel.out, p.chunks() * kTileSize, 0.f);
  // Finite, so that a query which has seen no key yet gets exp(-inf) and not exp(-inf + inf).
  std::fill_n(panel.max, kTile, std::numeric_limits<float>::lowest());
  std::fill_n(panel.sum, kTile, 0.f);
  for (int i = 0; p.depths && i < kTile; ++i) {
    panel.floors[i] = i < panel.span.count ? p.Floor(row, panel.span.first + i) : 0;
  }
}

template <class T>
void FinishPanel(const Problem& p, const ForwardArrays& arrays, int64_t row, const Panel& panel) {
  const auto out = OutputRows<T>(p, arrays.out, row, panel.span, panel.head);
  for (int token = 0; token < out.count; ++token) {
    const float inverse = 1 / panel.sum[token];
    for (int i = 0; i < out.width; i += kLanes) {
      StoreFirst(out.first + token * out.stride + i, Load(panel.out + Packed(token, i)) * inverse,
                 out.width - i);
    }
  }
  float* logsumexp = arrays.logsumexp + p.StatisticIndex(row, panel.span.first, panel.head);
  for (int i = 0; i < panel.span.count; ++i) logsumexp[i] = panel.max[i] + std::log(panel.sum[i]);
}

// Adds one tile of keys to a panel.
template <class Lane>
void ForwardTile(Prefetcher& ahead, const Problem& p, const Schedule& schedule, int64_t row,
                 int64_t key_tile, const float* keys, const float* values, Panel& panel,
                 float* scores) {
  const TileKind kind = schedule.Kind(row, panel.tile, key_tile);
  const auto softmax = kind == TileKind::kFull      ? Softmax<TileKind::kFull>
                       : kind == TileKind::kPartial ? Softmax<TileKind::kPartial>
                                                    : Softmax<TileKind::kWindowed>;
  alignas(64) float factors[kTile];
  for (const Part part : schedule.CutByQueries(row, panel.tile, key_tile)) {
    const int32_t first_key = key_tile * kTile + part.first_key;
    const int32_t first_position = p.offset[row] + panel.span.first + part.first_query;
    const int64_t at = row * p.keys + first_key;
    const Visibility seen{first_position, first_key, p.mask + at,
                          p.depths ? p.depths + at : nullptr, panel.floors + part.first_query};
    Dots<Lane>(ahead, part.keys, part.queries, p.head_size, keys + part.first_key * kTile,
               panel.queries + part.first_query, scores);
    softmax(part, 0, CapAndUnit(p, part.keys, part.queries, scores), seen, scores, panel, factors);
    AddWeighted<kTransposed, kRescaleAdd, Lane>(ahead, part.queries, part.keys, p.value_size,
                                                Lane::Down(scores, part.keys, scores),
                                                values + part.first_key / Lane::kPerLane * kTile,
                                                panel.out + part.first_query * kTile, factors);
  }
}

// The queries of the panels that start at this key tile, the outputs of those that finish at it,
// and then the next keys and values.
template <class T>
void PrefetchDuring(const Problem& p, const ForwardArrays& arrays, const Task& task,
                    int64_t key_tile, Panel* const* panels, int count, Prefetcher& ahead) {
  ahead.Clear();
  for (int i = 1; i < count; ++i) {  // The first panel needs its queries at once.
    if (panels[i]->started) continue;
    ahead.Add(QueryRows<const T>(p, p.q, task.row, panels[i]->span, panels[i]->head));
  }
  for (int i = 0; i < count; ++i) {
    if (panels[i]->last_key_tile != key_tile) continue;
    ahead.Add(OutputRows<T>(p, arrays.out, task.row, panels[i]->span, panels[i]->head));
  }
  if (key_tile == panels[count - 1]->last_key_tile) return;
  const Span next = TileSpan(key_tile + 1, p.keys);
  ahead.Add(KeyRows<const T>(p, p.k, task.row, next, task.kv_head));
  ahead.Add(ValueRows<const T>(p, p.v, task.row, next, task.kv_head));
}

// A panel starts at its first tile of keys and finishes at its last, so that its queries and its
// output are fetched behind the matmuls of the other panels.
template <class T, class Lane>
void ForwardAs(const Problem& p, const Schedule& schedule, const ForwardArrays& arrays,
               const Task& task, float* scratch) {
  const int block_size = p.chunks() * kTileSize;
  float* const scores = scratch;
  float* const keys = scores + kTileSize;
  float* const values = keys + block_size;
  Prefetcher ahead;

  Panel panels[kMaxBlock];
  const int count = task.end - task.begin;
  for (int i = 0; i < count; ++i) {
    PlacePanel(p, schedule, task, task.begin + i, values + (1 + 2 * i) * block_size, panels[i]);
  }
  for (int64_t key_tile = 0; key_tile <= panels[count - 1].last_key_tile; ++key_tile) {
    Panel* seeing[kMaxBlock];
    int seeing_count = 0;
    for (int i = 0; i < count; ++i) {
      if (schedule.Kind(task.row, panels[i].tile, key_tile) == TileKind::kEmpty) continue;
      seeing[seeing_count++] = &panels[i];
    }
    if (seeing_count == 0) continue;

    const Span span = TileSpan(key_tile, p.keys);
    Lane::PackAcross(KeyRows<const T>(p, p.k, task.row, span, task.kv_head), keys);
    Lane::PackDown(ValueRows<const T>(p, p.v, task.row, span, task.kv_head), values);
    PrefetchDuring<T>(p, arrays, task, key_tile, seeing, seeing_count, ahead);
    for (int i = 0; i < seeing_count; ++i) {
      if (!seeing[i]->started) StartPanel<T, Lane>(p, task.row, *seeing[i]);
      ForwardTile<Lane>(ahead, p, schedule, task.row, key_tile, keys, values, *seeing[i], scores);
    }
    for (int i = 0; i < seeing_count; ++i) {
      if (seeing[i]->last_key_tile == key_tile) FinishPanel<T>(p, arrays, task.row, *seeing[i]);
    }
  }
}

template <class Narrow>
void Forward(const Problem& p, const Schedule& schedule, const ForwardArrays& arrays,
             const Task& task, float* scratch) {
  (p.dtype == Dtype::kFloat32 ? ForwardAs<float, Floats>
                              : ForwardAs<Bfloat16, Narrow>)(p, schedule, arrays, task, scratch);
}
