// The backward pass of one task. Included by each isa_*.cc.
//
// A task owns a block of keys, and so their gradients, and visits each tile of queries that sees
// them. Scores are held as [query][key]: then only the task's own keys need transposing.

struct KeyTile {
  Span span;
  float* keys;
  float *keys_transposed, *values_transposed, *d_keys_transposed, *d_values_transposed;
  alignas(64) int32_t mask[kTile];  // 0 on padding.
};

struct QueryTile {
  int64_t tile, head;
  Span span;
  float *queries, *d_out, *d_queries;
  float *queries_down,
      *d_out_down;  // For sums over tokens. With a float to a lane, the same arrays.
  const float* logsumexp;
  float mean[kTile];  // out . d_out - d_logsumexp, which the softmax's gradient subtracts.
};

template <class T, class Lane>
void StartKeys(const Problem& p, const Task& task, int64_t tile, float* scratch, KeyTile& keys) {
  const int block_size = p.chunks() * kTileSize;
  keys.span = TileSpan(tile, p.keys);
  keys.keys = scratch;
  keys.keys_transposed = scratch + block_size;
  keys.values_transposed = scratch + 2 * block_size;
  keys.d_keys_transposed = scratch + 3 * block_size;
  keys.d_values_transposed = scratch + 4 * block_size;
  const auto k = KeyRows<const T>(p, p.k, task.row, keys.span, task.kv_head);
  const auto v = KeyRows<const T>(p, p.v, task.row, keys.span, task.kv_head);
  Lane::PackDown(k, keys.keys);
  Lane::PackAcrossAsDown(k, keys.keys_transposed);
  Lane::PackAcrossAsDown(v, keys.values_transposed);
  std::fill_n(keys.d_keys_transposed, 2 * block_size, 0.f);
  std::fill_n(keys.mask, kTile, 0);
  std::copy_n(p.mask + task.row * p.keys + keys.span.first, keys.span.count, keys.mask);
}

template <class T, class Lane>
void StartQueries(const Problem& p, const BackwardArrays& arrays, int64_t row, QueryTile& q) {
  const auto queries = QueryRows<const T>(p, p.q, row, q.span, q.head);
  const auto d_out = QueryRows<const T>(p, arrays.d_out, row, q.span, q.head);
  Lane::PackAcross(queries, q.queries);
  Lane::PackAcross(d_out, q.d_out);
  if constexpr (Lane::kPerLane > 1) {
    Lane::PackDown(queries, q.queries_down);
    Lane::PackDown(d_out, q.d_out_down);
  }
  const int64_t statistic = p.StatisticIndex(row, q.span.first, q.head);
  q.logsumexp = arrays.logsumexp + statistic;
  const auto out = QueryRows<const T>(p, arrays.out, row, q.span, q.head);
  for (int token = 0; token < out.count; ++token) {
    Vec sum{};
    for (int i = 0; i < out.width; i += kLanes) {
      sum += FloatsAcross<T>{out}(token, i) * FloatsAcross<T>{d_out}(token, i);
    }
    q.mean[token] = Sum(sum) - arrays.d_logsumexp[statistic + token];
  }
}

// This visit's d_q, then the operands of the next visit.
template <class T>
void PrefetchAfter(const Problem& p, const BackwardArrays& arrays, const Task& task,
                   const QueryTile& q, Prefetcher& ahead) {
  ahead.Clear();
  ahead.Add(QueryRows<float>(p, arrays.d_q_sum, task.row, q.span, q.head));
  const bool same_tile = (q.head + 1) % p.group() != 0;
  if (!same_tile && q.tile == 0) return;
  const Span span = same_tile ? q.span : TileSpan(q.tile - 1, p.queries);
  const int64_t head = same_tile ? q.head + 1 : task.kv_head * p.group();
  for (const void* array : {p.q, arrays.d_out, arrays.out}) {
    ahead.Add(QueryRows<const T>(p, array, task.row, span, head));
  }
}

// In place: scores become probabilities, and the probabilities' gradient that of the dots.
template <bool kPartial>
void SoftmaxGradient(const QueryTile& q, int32_t first_position, const KeyTile& keys, float scale,
                     float* scores, float* gradient) {
  for (int query = 0; query < q.span.count; ++query) {
    const Vec logsumexp = Splat(q.logsumexp[query]), mean = Splat(q.mean[query]);
    const int32_t position = first_position + query;
    for (int key = 0; key < (kPartial ? keys.span.count : kTile); key += kLanes) {
      const int at = query * kTile + key;
      Vec score = Load(scores + at);
      if (kPartial) {
        const Ints index = Iota(Lanes{}) + (static_cast<int32_t>(keys.span.first) + key);
        const Ints end = LoadAs<Ints>(keys.mask + key);
        score = (index <= position) & (end > position) ? score : Splat(kMasked);
      }
      const Vec probability = Exp(score - logsumexp);
      Store(scores + at, probability);
      Store(gradient + at, probability * (Load(gradient + at) - mean) * scale);
    }
  }
}

// Adds this task's share of d_q to that of the earlier keys, once theirs is in.
template <class T>
void AddQueryGradient(const Problem& p, const Schedule& schedule, const BackwardArrays& arrays,
                      const Task& task, const QueryTile& q, Turn* turns) {
  Turn& turn = turns[(task.row * p.heads + q.head) * p.query_tiles() + q.tile];
  int64_t before = task.begin - 1;
  while (before >= 0 && schedule.Kind(task.row, q.tile, before) == TileKind::kEmpty) --before;
  // The task that holds tile `before` was taken before this one and is running, so the wait ends.
  while (turn.load(std::memory_order_acquire) <= before) std::this_thread::yield();

  const bool first = before < 0, last = schedule.LastKeyTile(task.row, q.tile) < task.end;
  const auto sum = QueryRows<float>(p, arrays.d_q_sum, task.row, q.span, q.head);
  const auto result = QueryRows<T>(p, arrays.d_q, task.row, q.span, q.head);
  for (int token = 0; token < sum.count; ++token) {
    for (int i = 0; i < sum.width; i += kLanes) {
      const int64_t at = token * sum.stride + i;
      Vec total = Load(q.d_queries + Packed(token, i));
      if (!first) total += LoadFirst(sum.first + at, sum.width - i);
      last ? StoreFirst(result.first + at, total, sum.width - i)
           : StoreFirst(sum.first + at, total, sum.width - i);
    }
  }
  turn.store(task.end, std::memory_order_release);
}

// The five matmuls of one tile. The first tile of a visit sets d_queries; the others add to it.
template <class Lane>
void BackwardTile(Prefetcher& ahead, const Problem& p, TileKind kind, bool first,
                  int32_t first_position, QueryTile& q, KeyTile& keys, float* scores,
                  float* gradient) {
  const int m = q.span.count, n = keys.span.count, size = p.head_size;
  Dots<Lane>(ahead, m, n, size, q.queries, keys.keys_transposed, scores);
  Scale(m, p.scale, scores);
  Dots<Lane>(ahead, m, n, size, q.d_out, keys.values_transposed, gradient);
  (kind == TileKind::kPartial ? SoftmaxGradient<true> : SoftmaxGradient<false>)(q, first_position,
                                                                                keys, p.scale,
                                                                                scores, gradient);
  AddWeighted<kAdd, Lane>(ahead, n, m, size, q.d_out_down, Lane::Down(scores, m, scores),
                          keys.d_values_transposed);
  AddWeighted<kAdd, Lane>(ahead, n, m, size, q.queries_down, Lane::Down(gradient, m, scores),
                          keys.d_keys_transposed);
  const float* const left = Lane::Across(gradient, m, scores);
  const auto multiply = first ? Multiply<kPlain, kSet, Lane> : Multiply<kPlain, kAdd, Lane>;
  for (int chunk = 0; chunk * kTile < size; ++chunk) {
    multiply(ahead, m, ChunkWidth(size, chunk), CeilDiv(n, Lane::kPerLane), left,
             keys.keys + chunk * kTileSize, q.d_queries + chunk * kTileSize, nullptr);
  }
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
      StartQueries<T, Lane>(p, arrays, task.row, q);
      PrefetchAfter<T>(p, arrays, task, q, ahead);
      bool first = true;
      for (int i = 0; i < count; ++i) {
        const TileKind kind = schedule.Kind(task.row, q.tile, task.begin + i);
        if (kind == TileKind::kEmpty) continue;
        BackwardTile<Lane>(ahead, p, kind, std::exchange(first, false),
                           p.offset[task.row] + q.span.first, q, block[i], scores, gradient);
      }
      AddQueryGradient<T>(p, schedule, arrays, task, q, turns);
    }
  }
  for (int i = 0; i < count; ++i) {
    const KeyTile& keys = block[i];
    UnpackTransposed(keys.d_keys_transposed,
                     KeyRows<T>(p, arrays.d_k, task.row, keys.span, task.kv_head));
    UnpackTransposed(keys.d_values_transposed,
                     KeyRows<T>(p, arrays.d_v, task.row, keys.span, task.kv_head));
  }
}

template <class Narrow>
void Backward(const Problem& p, const Schedule& schedule, const BackwardArrays& arrays,
              const Task& task, Turn* turns, float* scratch) {
  (p.dtype == Dtype::kFloat32
       ? BackwardAs<float, Floats>
       : BackwardAs<Bfloat16, Narrow>)(p, schedule, arrays, task, turns, scratch);
}
