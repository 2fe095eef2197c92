// The forward pass of the gated delta rule, for one head of one row. Included by each isa_*.cc.
//
// With S the state of a token's entry, e what is left of that, and D what is left of each
// ancestor's update, a chunk's updates U and outputs O are
//   U = rate * (V - e * K S - (D * K K^T, below the diagonal) U)
//   O = e * Q S + (D * Q K^T) U
// Blocks of tokens are packed as in tile-inl.h. A state is a block for each kTile of its Dk rows.
namespace deltas {

using delta::BlockSize;
using delta::Chunk;
using delta::Entry;

constexpr int kSolvedAtOnce = 12;  // Tokens. Their earlier ones are taken in by one matmul.

// Calls visit(at) for the place of each vector of one token in a block.
template <class Visit>
INLINE void ForVectors(int token, int width, Visit visit) {
  for (int i = 0; i < width; i += kLanes) visit(Packed(token, i));
}

// Adds `factor` times one token of a block to another.
INLINE void AddToken(float* block, int to, int from, float factor, int width) {
  const float* const source = block + (from - to) * kTile;
  ForVectors(to, width,
             [&](int at) { Store(block + at, Load(block + at) + factor * Load(source + at)); });
}

// Multiplies each token of a block by its factor.
inline void Scale(int count, int width, const float* factors, const float* from, float* to) {
  for (int token = 0; token < count; ++token) {
    ForVectors(token, width, [&](int at) { Store(to + at, Load(from + at) * factors[token]); });
  }
}

struct FloatsOfBlock {
  const float* block;
  INLINE Vec operator()(int token, int element) const {
    return Load(block + Packed(token, element));
  }
};

class Forward {
 public:
  Forward(const delta::Rule& p, const delta::Route& route, int64_t row, int64_t head,
          float* workspace)
      : p_(p), route_(route), row_(row), head_(head), unused_(workspace) {}

  void Run() {
    records_ = unused_;
    for (const Chunk& chunk : route_.chunks) RunChunk(chunk, true);
  }

 protected:
  // What is left at a token of the update of each token of its chunk, and of the chunk's base.
  struct Path {
    const Chunk& chunk;
    int count;  // The chunk's tokens, as far as that one.
    float of_updates[kTile], of_base;
  };

  float* Take(int64_t floats) { return std::exchange(unused_, unused_ + floats); }

  template <class T>
  Rows<T> KeysOf(T* array, Span span) const {
    const int64_t key_head = head_ / (p_.heads / p_.key_heads);
    return {array + ((row_ * p_.length + span.first) * p_.key_heads + key_head) * dk_,
            p_.key_heads * dk_, span.count, dk_};
  }
  template <class T>
  Rows<T> ValuesOf(T* array, Span span) const {
    return {array + GateAt(span.first) * dv_, p_.heads * dv_, span.count, dv_};
  }
  int64_t GateAt(int64_t token) const { return (row_ * p_.length + token) * p_.heads + head_; }
  int64_t ParentOf(int64_t token) const { return p_.parents[row_ * p_.length + token]; }
  float DecayOf(int64_t token) const { return std::exp(p_.tokens.log_decays[GateAt(token)]); }

  // The backward pass needs every chunk's record. The forward pass needs only those in slots.
  float* BaseOf(const Chunk& chunk) const {
    return records_ + (p_.outputs ? chunk.slot : chunk.tokens.first / kTile) * RecordSize(p_);
  }
  float* UpdatesOf(const Chunk& chunk) const { return BaseOf(chunk) + StateSize(p_); }

  // to[count][outputs] from block[count][inputs] times a matrix that is stored as a state is.
  template <Into kInto>
  void Apply(int count, int inputs, int outputs, const float* block, const float* matrix,
             float* to) {
    AddWeighted<kPlain, kInto, Floats>(ahead_, count, ChunkWidth(inputs, 0), outputs, block, matrix,
                                       to);
    for (int i = 1; i * kTile < inputs; ++i) {
      AddWeighted<kPlain, kAdd, Floats>(ahead_, count, ChunkWidth(inputs, i), outputs,
                                        block + i * kTileSize, matrix + i * BlockSize(outputs), to);
    }
  }

  // state += keys^T values, over so many tokens.
  void AddOuter(int count, const float* keys, const float* values, float* state) {
    for (int i = 0; i * kTile < dk_; ++i) {
      AddWeighted<kTransposed, kAdd, Floats>(ahead_, ChunkWidth(dk_, i), count, dv_,
                                             keys + i * kTileSize, values,
                                             state + i * BlockSize(dv_));
    }
  }

  // Calls visit(at) for the place of each vector of a state.
  template <class Visit>
  INLINE void ForState(Visit visit) const {
    for (int i = 0; i < dk_; ++i) {
      const int64_t block = i / kTile * BlockSize(dv_);
      ForVectors(i % kTile, dv_, [&](int at) { visit(block + at); });
    }
  }

  // Returns the path to a token, and leaves the keys times its weights in `path_keys_`.
  Path PathTo(int64_t token) {
    const Chunk& chunk = route_.chunks[token / kTile];
    const int64_t first = chunk.tokens.first;
    Path path{chunk, static_cast<int>(token - first) + 1, {}, 1};
    for (; token >= first; token = ParentOf(token)) {
      path.of_updates[token - first] = path.of_base;
      path.of_base *= DecayOf(token);
    }
    Pack(KeysOf(p_.tokens.keys, {first, path.count}), path_keys_);
    Scale(path.count, dk_, path.of_updates, path_keys_, path_keys_);
    return path;
  }

  // Makes the state after a token of an earlier chunk.
  void Restore(int64_t token, float* state) {
    const Path path = PathTo(token);
    const float* const base = BaseOf(path.chunk);
    const bool has_base = path.chunk.has_base();
    ForState(
        [&](int64_t at) { Store(state + at, has_base ? Load(base + at) * path.of_base : Vec{}); });
    AddOuter(path.count, path_keys_, UpdatesOf(path.chunk), state);
  }

  // Makes all that a chunk needs of its keys and gates. Decays are products, so none overflows.
  void Begin(Span tokens) {
    const int count = tokens.count;
    Pack(KeysOf(p_.tokens.keys, tokens), keys_);
    StoreTransposed(count, dk_, FloatsOfBlock{keys_}, keys_transposed_);
    Dots<Floats>(ahead_, count, count, dk_, keys_, keys_transposed_, key_dots_);
    for (int i = 0; i < count; ++i) {
      const int64_t token = tokens.first + i, parent = ParentOf(token) - tokens.first;
      const float decay = DecayOf(token);
      rates_[i] = p_.tokens.rates[GateAt(token)];
      entry_decays_[i] = parent < 0 ? decay : decay * entry_decays_[parent];
      for (int j = 0; j < count; j += kLanes) {
        const Vec left = parent < 0 ? Vec{} : decay * Load(decays_ + parent * kTile + j);
        Store(decays_ + i * kTile + j, left);
        Store(erasures_ + i * kTile + j, -rates_[i] * left * Load(key_dots_ + i * kTile + j));
      }
      decays_[i * kTile + i] = 1;
    }
  }

  // Makes `query_dots_`, and the weights of the updates in the outputs.
  void Score(Span tokens) {
    Pack(KeysOf(p_.tokens.queries, tokens), queries_);
    Dots<Floats>(ahead_, tokens.count, tokens.count, dk_, queries_, keys_transposed_, query_dots_);
    for (int i = 0; i < tokens.count; ++i) {
      ForVectors(i, tokens.count,
                 [&](int at) { Store(scores_ + at, Load(decays_ + at) * Load(query_dots_ + at)); });
    }
  }

  // Asks for the inputs of the chunk that starts at this token, if there is one.
  void Prefetch(int64_t first, bool with_queries) {
    ahead_.Clear();
    if (first < 0 || first >= p_.length) return;
    const Span next = TileSpan(first / kTile, p_.length);
    ahead_.Add(KeysOf(p_.tokens.keys, next));
    ahead_.Add(ValuesOf(p_.tokens.values, next));
    if (with_queries) ahead_.Add(KeysOf(p_.tokens.queries, next));
    if (with_queries && p_.d_outputs) ahead_.Add(ValuesOf(p_.d_outputs, next));
  }

  // Makes a chunk's record, and its outputs if they are wanted.
  void RunChunk(const Chunk& chunk, bool with_outputs) {
    const int count = chunk.tokens.count;
    float* const updates = UpdatesOf(chunk);
    Prefetch(chunk.tokens.first + kTile, with_outputs);
    Begin(chunk.tokens);
    std::fill_n(updates, BlockSize(dv_), 0.f);
    if (with_outputs) {
      Score(chunk.tokens);
      std::fill_n(outputs_, BlockSize(dv_), 0.f);
    }
    for (const Entry& entry : chunk.entries) {
      float* const state = chunk.IsBase(entry) ? BaseOf(chunk) : state_;
      const int at = entry.first * kTile;
      Restore(entry.token, state);
      Apply<kSet>(entry.count, dk_, dv_, keys_ + at, state, updates + at);
      if (with_outputs) Apply<kSet>(entry.count, dk_, dv_, queries_ + at, state, outputs_ + at);
    }
    Pack(ValuesOf(p_.tokens.values, chunk.tokens), values_);
    for (int i = 0; i < count; ++i) {
      ForVectors(i, dv_, [&](int at) {
        Store(updates + at,
              rates_[i] * (Load(values_ + at) - entry_decays_[i] * Load(updates + at)));
      });
    }
    Solve(count, updates);
    if (!with_outputs) return;
    AddWeighted<kPlain, kRescaleAdd, Floats>(ahead_, count, count, dv_, scores_, updates, outputs_,
                                             entry_decays_);
    Unpack(outputs_, ValuesOf(p_.outputs, chunk.tokens));
  }

  // Adds to each token, from the first on, the erasures times the tokens before it.
  void Solve(int count, float* block) {
    for (int first = 0; first < count; first += kSolvedAtOnce) {
      const int end = std::min(count, first + kSolvedAtOnce);
      AddWeighted<kPlain, kAdd, Floats>(ahead_, end - first, first, dv_, erasures_ + first * kTile,
                                        block, block + first * kTile);
      for (int i = first; i < end; ++i) {
        for (int j = first; j < i; ++j) AddToken(block, i, j, erasures_[i * kTile + j], dv_);
      }
    }
  }

  const delta::Rule& p_;
  const delta::Route& route_;
  const int64_t row_, head_;
  const int dk_ = p_.key_size, dv_ = p_.value_size;
  Prefetcher ahead_;
  float rates_[kTile], entry_decays_[kTile];
  // The workspace. `WorkspaceSize` counts these, and those of the backward pass.
  float *unused_, *records_ = nullptr;
  float* const queries_ = Take(BlockSize(dk_));
  float* const keys_ = Take(BlockSize(dk_));
  float* const keys_transposed_ = Take(BlockSize(dk_));
  float* const path_keys_ = Take(BlockSize(dk_));
  float* const values_ = Take(BlockSize(dv_));
  float* const outputs_ = Take(BlockSize(dv_));
  float* const state_ = Take(StateSize(p_));
  float* const decays_ = Take(kTileSize);
  float* const key_dots_ = Take(kTileSize);
  float* const query_dots_ = Take(kTileSize);
  float* const erasures_ = Take(kTileSize);  // -rate * D * K K^T, below the diagonal.
  float* const scores_ = Take(kTileSize);    // D * Q K^T
};

}  // namespace deltas
