// Attention over a paged cache. Included by each isa_*.cc.
//
// The queries that read a page, of any rows and of all heads of a group, are multiplied with it
// together. Each query keeps its own running softmax and goes through its pages in order, so its
// bits do not depend on the others.
namespace decoding {

static_assert(kPanelScratch + kMaxRows * (2 * kMaxHeadSize + kPage + kLanes + 1) <=
              kScratchTiles * kTileSize);

template <class T>
void StoreToken(const PagedAttention& p, int64_t token, int64_t kv_head) {
  const int64_t size = p.head_size, position = p.positions[token], slot = position % kPage;
  const int64_t from = (token * p.kv_heads + kv_head) * size;
  const int64_t to = p.PageIndex(p.Table(token)[position / kPage], kv_head);
  T key[kMaxHeadSize];
  for (int i = 0; i < size; i += kLanes) {
    Store(key + i, LoadFirst(p.k + from + i, size - i));
    StoreFirst((T*)p.values + to + slot * size + i, LoadFirst(p.v + from + i, size - i), size - i);
  }
  for (int i = 0; i < size; ++i) ((T*)p.keys)[to + i * kPage + slot] = key[i];
}

void StoreTokens(const PagedAttention& p, const Readers& readers) {
  const auto store = p.storage == Storage::kFloat32 ? StoreToken<float> : StoreToken<Bfloat16>;
  for (int i = 0; i < readers.count; ++i) store(p, readers.tokens[i], readers.kv_head);
}

void CapScores(float* scores, int count, float cap) {
  const float inverse = 1 / cap;
  for (int i = 0; i < count; i += kLanes) Store(scores + i, Tanh(Load(scores + i) * inverse) * cap);
}

// Turns a query's scores on a page into weights, of which those outside [first, last] are 0. Its
// sums so far are scaled down if the greatest score has risen.
INLINE void Weigh(float* scores, int first, int last, float& greatest, float* total, float* out,
                  int size) {
  constexpr int kVectors = kPage / kLanes;
  const Vec hidden = Splat(-std::numeric_limits<float>::infinity());
  Vec score[kVectors], most = Splat(greatest);
  UNROLL for (int v = 0; v < kVectors; ++v) score[v] = Load(scores + v * kLanes);
  if (first > 0 || last < kPage - 1) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const Ints slot = Iota(Lanes{}) + v * kLanes;
      score[v] = slot < first ? hidden : score[v];
      score[v] = slot > last ? hidden : score[v];
    }
  }
  UNROLL for (int v = 0; v < kVectors; ++v) most = Max(most, score[v]);
  UNROLL for (int width = kLanes; width > 1; width /= 2) {
    most = Max(Zip<0>(most, most, Lanes{}), Zip<kLanes / 2>(most, most, Lanes{}));
  }
  const Vec kept = Exp(greatest - most);
  for (int i = 0; i < size; i += kLanes) Store(out + i, Load(out + i) * kept);
  Vec sum = Load(total) * kept;
  UNROLL for (int v = 0; v < kVectors; ++v) {
    const Vec weight = Exp(score[v] - most);
    Store(scores + v * kLanes, weight);
    sum += weight;
  }
  Store(total, sum);
  greatest = most[0];
}

// Adjacent readers, [begin, end), that see the same page at one index of their tables.
struct Visit {
  int64_t index, begin, end, page;
};

// Returns the first visit from this reader at this index on, or one of no readers if all are done.
Visit NextVisit(const PagedAttention& p, const Readers& readers, int64_t index, int64_t begin) {
  const auto page_of = [&](int64_t reader) {
    const int64_t token = readers.tokens[reader];
    const bool sees = p.FirstSeen(token) / kPage <= index && index <= p.positions[token] / kPage;
    return sees ? p.Table(token)[index] : -1;
  };
  for (; index < p.table_size; ++index, begin = 0) {
    for (; begin < readers.count; ++begin) {
      if (const int64_t page = page_of(begin); page >= 0) {
        int64_t end = begin + 1;
        while (end < readers.count && page_of(end) == page) ++end;
        return {index, begin, end, page};
      }
    }
    bool has_more = false;
    for (int i = 0; i < readers.count; ++i) {
      has_more |= p.positions[readers.tokens[i]] / kPage > index;
    }
    if (!has_more) break;
  }
  return {};
}

template <class T>
void AttendAs(const PagedAttention& p, const Readers& readers, float* scratch) {
  const int group = p.group(), size = p.head_size, queries = readers.count * group;
  const int padded_size = CeilDiv(size, kPanel) * kPanel;
  const Strided<float> q{scratch + kPanelScratch, padded_size}, out{q.Row(queries), padded_size};
  const Strided<float> scores{out.Row(queries), kPage}, totals{scores.Row(queries), kLanes};
  float* const greatest = totals.Row(queries);
  const auto head = [&](int query) { return readers.kv_head * group + query % group; };
  const auto place = [&](int query) {
    return (readers.tokens[query / group] * p.heads + head(query)) * size;
  };
  for (int query = 0; query < queries; ++query) {
    const float* const from = p.q + place(query);
    for (int i = 0; i < size; i += kLanes) {
      Store(q.Row(query) + i, LoadFirst(from + i, size - i) * p.scale);
    }
    std::fill_n(out.Row(query), padded_size, 0.f);
    Store(totals.Row(query), Vec{});
    greatest[query] = std::numeric_limits<float>::lowest();
    // A sink is a first key, whose value is 0.
    if (p.sinks) greatest[query] = p.sinks[head(query)], totals.Row(query)[0] = 1;
  }

  for (Visit at = NextVisit(p, readers, 0, 0), next; at.end; at = next) {
    next = NextVisit(p, readers, at.index, at.end);
    const int64_t start = at.index * kPage, page = p.PageIndex(at.page, readers.kv_head);
    const int first = at.begin * group, rows = (at.end - at.begin) * group;
    const Strided<const T> keys{(const T*)p.keys + page, kPage};
    const Strided<const T> values{(const T*)p.values + page, size};
    int used = 0;  // Slots beyond these may hold anything.
    for (int64_t reader = at.begin; reader < at.end; ++reader) {
      const int64_t token = readers.tokens[reader], slot = p.positions[token] - start;
      if (p.separate_rows && slot < kPage) StoreToken<T>(p, token, readers.kv_head);
      used = std::max<int>(used, std::min<int64_t>(slot + 1, kPage));
    }
    Stream ahead(values.first, 0);
    for (int i = 0; i < size; i += kDepth) {
      AddPanel({q.Row(first) + i, q.stride}, rows, keys.From(i, 0), std::min(kDepth, size - i),
               kPage, scores.From(first, 0), i == 0, ahead, scratch);
    }
    if (p.soft_cap) CapScores(scores.Row(first), rows * kPage, p.soft_cap);
    for (int64_t reader = at.begin; reader < at.end; ++reader) {
      const int64_t token = readers.tokens[reader];
      for (int query = reader * group; query < (reader + 1) * group; ++query) {
        Weigh(scores.Row(query), p.FirstSeen(token) - start, p.positions[token] - start,
              greatest[query], totals.Row(query), out.Row(query), size);
      }
    }
    ahead =
        next.end ? Stream((const T*)p.keys + p.PageIndex(next.page, readers.kv_head), 0) : Stream();
    for (int i = 0; i < size; i += kPanel) {
      AddPanel({scores.Row(first), kPage}, rows, values.From(0, i), used,
               std::min(kPanel, size - i), out.From(first, i), false, ahead, scratch);
    }
  }

  for (int query = 0; query < queries; ++query) {
    const float share = 1 / Sum(Load(totals.Row(query)));
    float* const to = p.out + place(query);
    for (int i = 0; i < size; i += kLanes) {
      StoreFirst(to + i, Load(out.Row(query) + i) * share, size - i);
    }
  }
}

void Attend(const PagedAttention& p, const Readers& readers, float* scratch) {
  (p.storage == Storage::kFloat32 ? AttendAs<float> : AttendAs<Bfloat16>)(p, readers, scratch);
}

}  // namespace decoding
