// One task of attention's backward pass. Included by each isa_*.cc.
//
// A task owns a block of keys, and so their gradients, and visits each tile of queries that sees
// them. Scores are held as [query][key]: then only the task's own keys need transposing.

struct KeyTile {
  Span span;
  float *keys, *keys_transposed, *values_transposed, *d_keys, *d_values;
  alignas(64) int32_t mask[kTile];    // 0 on padding.
  alignas(64) int32_t depths[kTile];  // With a window.
};

struct QueryTile {
  int64_t tile, head;
  Span span;
  int32_t first_position;
  float *queries, *d_out, *d_queries;
  float *queries_down,
      *d_out_down;  // For sums over tokens. With a float to a lane, the same arrays.
  const float* logsumexp;
  float mean[kTile];      // out . d_out - d_logsumexp, which the softmax's gradient subtracts.
  int32_t floors[kTile];  // With a window.
};

template <class T, class Lane>
void StartKeys(const Problem& p, const Task& task, int64_t tile, float* scratch, KeyTile& keys) {
  const int block_size = p.chunks() * kTileSize;
  keys.span = TileSpan(tile, p.keys);
  keys.keys = scratch;
  keys.keys_transposed = scratch + block_size;
  keys.values_transposed = scratch + 2 * block_size;
  keys.d_keys = scratch + 3 * block_size;
  keys.d_values = scratch + 4 * block_size;
  const auto k = KeyRows<const T>(p, p.k, task.row, keys.span, task.kv_head);
  const auto v = ValueRows<const T>(p, p.v, task.row, keys.span, task.kv_head);
  Lane::PackDown(k, keys.keys);
  Lane::PackAcrossAsDown(k, keys.keys_transposed);
  Lane::PackAcrossAsDown(v, keys.values_transposed);
  std::fill_n(keys.d_keys, 2 * block_size, 0.f);
  std::fill_n(keys.mask, kTile, 0);
  std::copy_n(p.mask + task.row * p.keys + keys.span.first, keys.span.count, keys.mask);
  if (!p.depths) return;
  std::fill_n(keys.depths, kTile, 0);
  std::copy_n(p.depths + task.row * p.keys + keys.span.first, keys.span.count, keys.depths);
}

template <class T, class Lane>
void StartQueries(const Problem& p, const BackwardArrays& arrays, int64_t row, QueryTile& q) {
  const auto queries = QueryRows<const T>(p, p.q, row, q.span, q.head);
  const auto d_out = OutputRows<const T>(p, arrays.d_out, row, q.span, q.head);
  Lane::PackAcross(queries, q.queries);
  Lane::PackAcross(d_out, q.d_out);
  if constexpr (Lane::kPerLane > 1) {
    Lane::PackDown(queries, q.queries_down);
    Lane::PackDown(d_out, q.d_out_down);
  }
  q.first_position = p.offset[row] + q.span.first;
  for (int i = 0; p.depths && i < q.span.count; ++i) q.floors[i] = p.Floor(row, q.span.first + i);
  const int64_t statistic = p.StatisticIndex(row, q.span.first, q.head);
  q.logsumexp = arrays.logsumexp + statistic;
  const auto out = OutputRows<const T>(p, arrays.out, row, q.span, q.head);
  for (int token = 0; token < out.count; ++token) {
    Vec sum{};
    for (int i = 0; i < out.width; i += kLanes) {
      sum += FloatsAcross<T>{out}(token, i) * FloatsAcross<T>{d_out}(token, i);
    }
    q.mean[token] = Sum(sum) - arrays.d_logsumexp[statistic + token];
  }
}

// The operands of the task's next visit: to the next head, or the next tile that sees its keys.
template <class T>
void PrefetchNextVisit(const Problem& p, const Schedule& schedule, const BackwardArrays& arrays,
                       const Task& task, const QueryTile& q, Prefetcher& ahead) {
  int64_t tile = q.tile, head = q.head + 1;
  if (head % p.group() == 0) head -= p.group(), --tile;
  if (tile < 0 || !schedule.AnyVisible(task.row, tile, task.begin, task.end)) return;
  const Span span = TileSpan(tile, p.queries);
  ahead.Add(QueryRows<const T>(p, p.q, task.row, span, head));
  for (const void* array : {arrays.d_out, arrays.out}) {
    ahead.Add(OutputRows<const T>(p, array, task.row, span, head));
  }
  if (schedule.AnyVisible(task.row, tile, 0, task.begin)) {
    ahead.Add(QueryRows<float>(p, arrays.d_q_sum, task.row, span, head));
  }
}

// In place: a part's dots become probabilities, and the probabilities' gradient that of the dots.
template <TileKind kKind, bool kCapped>
void SoftmaxGradient(const Problem& p, Part part, const QueryTile& q, const KeyTile& keys,
                     float* scores, float* gradient) {
  const int columns = kKind == TileKind::kFull ? kTile : part.keys;
  const float scale = p.scale, unit = CapAndUnit(p, part.queries, columns, scores);
  const int32_t first_key = keys.span.first + part.first_key;
  for (int row = 0; row < part.queries; ++row) {
    const int query = part.first_query + row;
    const Vec logsumexp = Splat(q.logsumexp[query]), mean = Splat(q.mean[query]);
    Queries one{Ints{} + (q.first_position + query)};
    if (kKind == TileKind::kWindowed) one.floor = Ints{} + q.floors[query];
    for (int column = 0; column < columns; column += kLanes) {
      const int at = row * kTile + column;
      const Vec dots = Load(scores + at);
      Vec score = Scaled(dots, unit);
      if (kKind != TileKind::kFull) {
        const int key = part.first_key + column;
        Keys some{Iota(Lanes{}) + (first_key + column), LoadAs<Ints>(keys.mask + key)};
        if (kKind == TileKind::kWindowed) some.depth = LoadAs<Ints>(keys.depths + key);
        score = Masked<kKind>(score, one, some);
      }
      const Vec probability = Exp(score - logsumexp);
      Store(scores + at, probability);
      const Vec slope = kCapped ? (1.f - dots * dots) * scale : Splat(scale);
      Store(gradient + at, (Load(gradient + at) - mean) * slope * probability);
    }
  }
}

template <bool kCapped>
auto SoftmaxGradientOf(TileKind kind) {
  return kind == TileKind::kFull      ? SoftmaxGradient<TileKind::kFull, kCapped>
         : kind == TileKind::kPartial ? SoftmaxGradient<TileKind::kPartial, kCapped>
                                      : SoftmaxGradient<TileKind::kWindowed, kCapped>;
}

// Takes over the sum of d_q from the task that holds the keys before, once that is done with it.
void TakeQueryGradient(const Problem& p, const Schedule& schedule, const BackwardArrays& arrays,
                       const Task& task, const Turn& turn, QueryTile& q) {
  int64_t before = task.begin - 1;
  while (before >= 0 && schedule.Kind(task.row, q.tile, before) == TileKind::kEmpty) --before;
  if (before < 0) {
    std::fill_n(q.d_queries, p.chunks() * kTileSize, 0.f);
    return;
  }
  // The task that holds tile `before` was taken before this one and is running, so the wait ends.
  while (turn.load(std::memory_order_acquire) <= before) std::this_thread::yield();
  Pack(QueryRows<const float>(p, arrays.d_q_sum, task.row, q.span, q.head), q.d_queries);
}

// The five matmuls of one part of a tile.
template <class Lane>
void BackwardPart(Prefetcher& ahead, const Problem& p, TileKind kind, Part part, QueryTile& q,
                  KeyTile& keys, float* scores, float* gradient) {
  const int m = part.queries, n = part.keys, size = p.head_size, value_size = p.value_size;
  // Where the part's tokens start in a plain block, and in one that is packed down.
  const int query = part.first_query * kTile, query_down = query / Lane::kPerLane;
  const int key = part.first_key * kTile, key_down = key / Lane::kPerLane;
  Dots<Lane>(ahead, m, n, size, q.queries + query, keys.keys_transposed + part.first_key, scores);
  Dots<Lane>(ahead, m, n, value_size, q.d_out + query, keys.values_transposed + part.first_key,
             gradient);
  const auto softmax = p.soft_cap ? SoftmaxGradientOf<true>(kind) : SoftmaxGradientOf<false>(kind);
  softmax(p, part, q, keys, scores, gradient);
  AddWeighted<kTransposed, kAdd, Lane>(ahead, n, m, value_size, Lane::Down(scores, m, scores),
                                       q.d_out_down + query_down, keys.d_values + key);
  AddWeighted<kTransposed, kAdd, Lane>(ahead, n, m, size, Lane::Down(gradient, m, scores),
                                       q.queries_down + query_down, keys.d_keys + key);
  AddWeighted<kPlain, kAdd, Lane>(ahead, m, n, size, Lane::Across(gradient, m, scores),
                                  keys.keys + key_down, q.d_queries + query);
}

template <class T, class Lane>
void BackwardAs(const Problem& p, const Schedule& schedule, const BackwardArrays& arrays,
                const Task& task, Turn* turns, float* scratch) {
  const int block_size = p.chunks() * kTileSize;
  float* const scores = scratch;
  float* const gradient = scores + kTileSize;
  Prefetcher ahead;
  QueryTile q;
  q.queries = gradient + kTileSize;
  q.d_out = q.queries + block_size;
  q.queries_down = Lane::kPerLane > 1 ? q.d_out + block_size : q.queries;
  q.d_out_down = q.queries_down + block_size;
  q.d_queries = q.d_out_down + block_size;

  KeyTile block[kMaxBlock];
  const int count = task.end - task.begin;
  for (int i = 0; i < count; ++i) {
    StartKeys<T, Lane>(p, task, task.begin + i, q.d_queries + (1 + 5 * i) * block_size, block[i]);
  }
  // Last queries first: every task of a causal row starts there, so each trails the one before
  // it by a single tile, and none waits long for its turn.
  for (q.tile = p.query_tiles() - 1; q.tile >= 0; --q.tile) {
    if (!schedule.AnyVisible(task.row, q.tile, task.begin, task.end)) continue;
    q.span = TileSpan(q.tile, p.queries);
    for (q.head = task.kv_head * p.group(); q.head < (task.kv_head + 1) * p.group(); ++q.head) {
      Turn& turn = turns[(task.row * p.heads + q.head) * p.query_tiles() + q.tile];
      const auto d_q = QueryRows<T>(p, arrays.d_q, task.row, q.span, q.head);
      const auto d_q_sum = QueryRows<float>(p, arrays.d_q_sum, task.row, q.span, q.head);
      const bool is_last = schedule.LastKeyTile(task.row, q.tile) < task.end;
      StartQueries<T, Lane>(p, arrays, task.row, q);
      TakeQueryGradient(p, schedule, arrays, task, turn, q);
      ahead.Clear();
      is_last ? ahead.Add(d_q) : ahead.Add(d_q_sum);
      PrefetchNextVisit<T>(p, schedule, arrays, task, q, ahead);
      for (int i = 0; i < count; ++i) {
        const TileKind kind = schedule.Kind(task.row, q.tile, task.begin + i);
        if (kind == TileKind::kEmpty) continue;
        for (const Part part : schedule.CutByKeys(task.row, q.tile, task.begin + i)) {
          BackwardPart<Lane>(ahead, p, kind, part, q, block[i], scores, gradient);
        }
      }
      is_last ? Unpack(q.d_queries, d_q) : Unpack(q.d_queries, d_q_sum);
      turn.store(task.end, std::memory_order_release);
    }
  }
  for (int i = 0; i < count; ++i) {
    const KeyTile& keys = block[i];
    Unpack(keys.d_keys, KeyRows<T>(p, arrays.d_k, task.row, keys.span, task.kv_head));
    Unpack(keys.d_values, ValueRows<T>(p, arrays.d_v, task.row, keys.span, task.kv_head));
  }
}

template <class Narrow>
void Backward(const Problem& p, const Schedule& schedule, const BackwardArrays& arrays,
              const Task& task, Turn* turns, float* scratch) {
  (p.dtype == Dtype::kFloat32
       ? BackwardAs<float, Floats>
       : BackwardAs<Bfloat16, Narrow>)(p, schedule, arrays, task, turns, scratch);
}
