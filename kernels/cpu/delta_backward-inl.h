// The backward pass of the gated delta rule. Included by each isa_*.cc.
//
// It first makes the records of one head again, so that nothing is kept between the passes. Then it
// goes through the chunks from the last. Each sends the gradients of its entries' states to the
// slots of the chunks that they lie in.
namespace deltas {

INLINE float Dot(int token, int width, const float* a, const float* b) {
  Vec sum{};
  ForVectors(token, width, [&](int at) { sum += Load(a + at) * Load(b + at); });
  return Sum(sum);
}

inline void AddTo(Rows<float> to, const float* block) {
  for (int token = 0; token < to.count; ++token) {
    const rowwise::Line<float> line{to.first + token * to.stride, to.width};
    for (int i = 0; i < to.width; i += kLanes)
      line.Set(i, line[i] + Load(block + Packed(token, i)));
  }
}

class Backward : Forward {
 public:
  using Forward::Forward;

  void Run() {
    slots_ = Take(route_.slots * RecordSize(p_));
    records_ = unused_;
    ClearGradients();
    for (const Chunk& chunk : route_.chunks) RunChunk(chunk, false);
    for (auto chunk = route_.chunks.rbegin(); chunk != route_.chunks.rend(); ++chunk) {
      PullBack(*chunk);
    }
  }

 private:
  float* DBaseOf(const Chunk& chunk) const { return slots_ + chunk.slot * RecordSize(p_); }
  float* DUpdatesOf(const Chunk& chunk) const { return DBaseOf(chunk) + StateSize(p_); }

  // Clears all that is added to. The heads that share a key head add to its gradients in turn.
  void ClearGradients() {
    std::fill_n(slots_, route_.slots * RecordSize(p_), 0.f);
    for (int64_t token = 0; token < p_.length; ++token) {
      p_.gradients.log_decays[GateAt(token)] = 0;
      if (head_ % (p_.heads / p_.key_heads)) continue;
      std::fill_n(KeysOf(p_.gradients.queries, {token, 1}).first, dk_, 0.f);
      std::fill_n(KeysOf(p_.gradients.keys, {token, 1}).first, dk_, 0.f);
    }
  }

  void PullBack(const Chunk& chunk) {
    const Span tokens = chunk.tokens;
    const int count = tokens.count;
    float* const d_targets = DUpdatesOf(chunk);  // Once solved, those of rate * (V - e * K S).
    Prefetch(tokens.first - kTile, true);
    ahead_.Add(KeysOf(p_.gradients.queries, tokens));
    ahead_.Add(KeysOf(p_.gradients.keys, tokens));
    ahead_.Add(ValuesOf(p_.gradients.values, tokens));
    Begin(tokens);
    Score(tokens);
    Pack(ValuesOf(p_.d_outputs, tokens), outputs_);
    AddWeighted<kTransposed, kAdd, Floats>(ahead_, count, count, dv_, scores_, outputs_, d_targets);
    SolveTransposed(count, d_targets);
    StoreTransposed(count, dv_, FloatsOfBlock{UpdatesOf(chunk)}, updates_transposed_);
    Dots<Floats>(ahead_, count, count, dv_, outputs_, updates_transposed_, d_query_dots_);
    Dots<Floats>(ahead_, count, count, dv_, d_targets, updates_transposed_, d_key_dots_);

    Pack(ValuesOf(p_.tokens.values, tokens), values_);
    for (int i = 0; i < count; ++i) d_rates_[i] = Dot(i, dv_, d_targets, values_);
    Scale(count, dv_, rates_, d_targets, values_);
    Unpack(values_, ValuesOf(p_.gradients.values, tokens));

    ThroughEntries(chunk, d_targets);
    ThroughDots(tokens);
    AddTo(KeysOf(p_.gradients.queries, tokens), d_queries_);
    AddTo(KeysOf(p_.gradients.keys, tokens), d_keys_);
    for (int i = 0; i < count; ++i) p_.gradients.rates[GateAt(tokens.first + i)] = d_rates_[i];
    std::fill_n(DBaseOf(chunk), RecordSize(p_), 0.f);  // The slot goes to an earlier chunk.
  }

  // Adds to each token, from the last on, its erasures in the tokens after it times those.
  void SolveTransposed(int count, float* block) {
    for (int end = count; end > 0; end -= kSolvedAtOnce) {
      const int first = std::max(0, end - kSolvedAtOnce);
      AddWeighted<kTransposed, kAdd, Floats>(ahead_, end - first, count - end, dv_,
                                             erasures_ + end * kTile + first, block + end * kTile,
                                             block + first * kTile);
      for (int j = end - 1; j >= first; --j) {
        for (int i = j + 1; i < end; ++i) AddToken(block, j, i, erasures_[i * kTile + j], dv_);
      }
    }
  }

  // Starts the gradients of the queries and keys with their share of Q S and K S.
  void ThroughEntries(const Chunk& chunk, float* d_targets) {
    const int count = chunk.tokens.count;
    float minus_rates[kTile];
    for (int i = 0; i < count; ++i) minus_rates[i] = -rates_[i];
    Scale(count, dv_, entry_decays_, outputs_, outputs_);
    Scale(count, dv_, entry_decays_, d_targets, d_targets);
    Scale(count, dv_, minus_rates, d_targets, values_);  // The gradient of K S.
    std::fill_n(d_queries_, BlockSize(dk_), 0.f);
    std::fill_n(d_keys_, BlockSize(dk_), 0.f);
    for (const Entry& entry : chunk.entries) {
      const bool is_base = chunk.IsBase(entry);
      const int at = entry.first * kTile;
      if (!is_base) Restore(entry.token, state_);
      TransposeState(is_base ? BaseOf(chunk) : state_);
      Apply<kSet>(entry.count, dv_, dk_, outputs_ + at, state_transposed_, d_queries_ + at);
      Apply<kSet>(entry.count, dv_, dk_, d_targets + at, state_transposed_, d_keys_ + at);
      float* const d_state = is_base ? DBaseOf(chunk) : state_;
      if (!is_base) std::fill_n(d_state, StateSize(p_), 0.f);
      AddOuter(entry.count, queries_ + at, outputs_ + at, d_state);
      AddOuter(entry.count, keys_ + at, values_ + at, d_state);
      ThroughRestore(entry.token, d_state);
    }
    for (int i = 0; i < count; ++i) {
      const float along_key = Dot(i, dk_, keys_, d_keys_);
      d_rates_[i] -= along_key;
      d_log_entry_decays_[i] = Dot(i, dk_, queries_, d_queries_) - rates_[i] * along_key;
    }
    Scale(count, dk_, minus_rates, d_keys_, d_keys_);
  }

  // Sends the gradient of the state after a token to that token's chunk.
  void ThroughRestore(int64_t token, const float* d_state) {
    const Path path = PathTo(token);
    const Chunk& chunk = path.chunk;
    Apply<kAdd>(path.count, dk_, dv_, path_keys_, d_state, DUpdatesOf(chunk));
    TransposeState(d_state);
    Apply<kSet>(path.count, dv_, dk_, UpdatesOf(chunk), state_transposed_, d_path_keys_);
    Vec along_base{};
    if (chunk.has_base()) {
      const float* const base = BaseOf(chunk);
      float* const d_base = DBaseOf(chunk);
      ForState([&](int64_t at) {
        const Vec gradient = Load(d_state + at) * path.of_base;
        along_base += gradient * Load(base + at);
        Store(d_base + at, Load(d_base + at) + gradient);
      });
    }
    float d_log_decay = Sum(along_base);  // A token's decay acts on all that came before it.
    for (int i = 0; i < path.count; ++i) {
      if (path.of_updates[i] == 0) continue;
      p_.gradients.log_decays[GateAt(chunk.tokens.first + i)] += d_log_decay;
      d_log_decay += Dot(i, dk_, path_keys_, d_path_keys_);
    }
    Scale(path.count, dk_, path.of_updates, d_path_keys_, d_path_keys_);
    AddTo(KeysOf(p_.gradients.keys, {chunk.tokens.first, path.count}), d_path_keys_);
  }

  // Goes on from the gradients of the scores and the erasures, which are not yet masked.
  void ThroughDots(Span tokens) {
    const int count = tokens.count;
    float* const d_log_decays = scores_;  // Of each element of D.
    for (int i = 0; i < count; ++i) {
      Vec along_rate{};
      for (int j = 0; j < count; j += kLanes) {
        const int at = i * kTile + j;
        const Vec decays = Load(decays_ + at), d_scores = Load(d_query_dots_ + at);
        const Vec of_ancestors = Iota(Lanes{}) + j < i ? decays : Vec{};
        const Vec d_erasures = Load(d_key_dots_ + at) * of_ancestors;
        const Vec of_keys = d_erasures * Load(key_dots_ + at);
        along_rate += of_keys;
        Store(d_query_dots_ + at, d_scores * decays);
        Store(d_key_dots_ + at, -rates_[i] * d_erasures);
        Store(d_log_decays + at,
              d_scores * of_ancestors * Load(query_dots_ + at) - rates_[i] * of_keys);
      }
      d_rates_[i] -= Sum(along_rate);
    }
    // A token's decay acts on every pair of an ancestor with itself or a descendant.
    for (int i = count - 1; i >= 0; --i) {
      const int64_t parent = ParentOf(tokens.first + i) - tokens.first;
      Vec sum{};
      for (int j = 0; j < i; j += kLanes) {
        sum += Iota(Lanes{}) + j < i ? Load(d_log_decays + i * kTile + j) : Vec{};
      }
      p_.gradients.log_decays[GateAt(tokens.first + i)] += Sum(sum) + d_log_entry_decays_[i];
      if (parent < 0) continue;
      AddToken(d_log_decays, parent, i, 1, count);
      d_log_entry_decays_[parent] += d_log_entry_decays_[i];
    }
    AddWeighted<kPlain, kAdd, Floats>(ahead_, count, count, dk_, d_query_dots_, keys_, d_queries_);
    AddWeighted<kTransposed, kAdd, Floats>(ahead_, count, count, dk_, d_query_dots_, queries_,
                                           d_keys_);
    for (int i = 0; i < count; ++i) {  // K K^T is symmetric.
      for (int j = 0; j < i; ++j) d_key_dots_[j * kTile + i] = d_key_dots_[i * kTile + j];
    }
    AddWeighted<kPlain, kAdd, Floats>(ahead_, count, count, dk_, d_key_dots_, keys_, d_keys_);
  }

  void TransposeState(const float* state) {
    const int key_tiles = CeilDiv(dk_, kTile), value_tiles = CeilDiv(dv_, kTile);
    for (int i = 0; i < key_tiles; ++i) {
      for (int j = 0; j < value_tiles; ++j) {
        StoreTransposed(ChunkWidth(dk_, i), ChunkWidth(dv_, j),
                        FloatsOfBlock{state + (i * value_tiles + j) * kTileSize},
                        state_transposed_ + (j * key_tiles + i) * kTileSize);
      }
    }
  }

  float d_rates_[kTile], d_log_entry_decays_[kTile];
  float* slots_ = nullptr;
  float* const d_queries_ = Take(BlockSize(dk_));
  float* const d_keys_ = Take(BlockSize(dk_));
  float* const d_path_keys_ = Take(BlockSize(dk_));
  float* const updates_transposed_ = Take(BlockSize(dv_));
  float* const state_transposed_ = Take(StateSize(p_));
  float* const d_query_dots_ = Take(kTileSize);
  float* const d_key_dots_ = Take(kTileSize);
};

inline void RunRule(const delta::Rule& p, const delta::Route& route, int64_t row, int64_t key_head,
                    float* workspace) {
  const int64_t group = p.heads / p.key_heads;
  for (int64_t head = key_head * group; head < (key_head + 1) * group; ++head) {
    if (p.outputs) {
      Forward(p, route, row, head, workspace).Run();
    } else {
      Backward(p, route, row, head, workspace).Run();
    }
  }
}

}  // namespace deltas
