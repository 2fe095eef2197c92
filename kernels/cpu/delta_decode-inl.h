// The gated delta rule for decoding, a token at a time. Included by each isa_*.cc.
//
// The columns of a state do not meet, so a strip of them stays in the cache for a run of tokens.
namespace deltas {

// Moves kVectors vectors of each row of a state on by one token. The last may be partial.
template <int kVectors>
INLINE void AdvanceStrip(const delta::Advance& p, int64_t token, int64_t head, int first, int width,
                         float* state) {
  const int64_t gate = token * p.heads + head;
  const int64_t at = (token * p.key_heads + head / (p.heads / p.key_heads)) * p.key_size;
  const float *const query = p.tokens.queries + at, *const key = p.tokens.keys + at;
  const float decay = std::exp(p.tokens.log_decays[gate]), rate = p.tokens.rates[gate];
  const auto strip = [&](const float* row) {
    return rowwise::Line<float>{const_cast<float*>(row) + first,
                                kVectors > 1 ? kVectors * kLanes : width};
  };
  Vec updates[kVectors] = {}, outputs[kVectors] = {};
  for (int i = 0; i < p.key_size; ++i) {
    const auto line = strip(state + i * p.value_size);
    UNROLL for (int j = 0; j < kVectors; ++j) updates[j] += key[i] * line[j * kLanes];
  }
  const auto value = strip(p.tokens.values + gate * p.value_size);
  UNROLL for (int j = 0; j < kVectors; ++j) {
    updates[j] = rate * (value[j * kLanes] - decay * updates[j]);
  }
  for (int i = 0; i < p.key_size; ++i) {
    const auto line = strip(state + i * p.value_size);
    const float own_key = key[i], own_query = query[i];
    UNROLL for (int j = 0; j < kVectors; ++j) {
      const Vec moved = decay * line[j * kLanes] + own_key * updates[j];
      line.Set(j * kLanes, moved);
      outputs[j] += own_query * moved;
    }
  }
  const auto output = strip(p.outputs + gate * p.value_size);
  UNROLL for (int j = 0; j < kVectors; ++j) output.Set(j * kLanes, outputs[j]);
}

template <int kVectors = (kLanes == 16 ? 8 : 4)>
void AdvanceStrips(const delta::Advance& p, Span tokens, int64_t head, int first, float* state) {
  for (; p.value_size - first > (kVectors > 1 ? kVectors * kLanes - 1 : 0);
       first += kVectors * kLanes) {
    for (int64_t token = tokens.first; token < tokens.first + tokens.count; ++token) {
      AdvanceStrip<kVectors>(p, token, head, first, p.value_size - first, state);
    }
  }
  if constexpr (kVectors > 1) AdvanceStrips<kVectors / 2>(p, tokens, head, first, state);
}

inline void Advance(const delta::Advance& p, Span tokens, int64_t head) {
  const int64_t size = int64_t{p.key_size} * p.value_size;
  float* const state = p.states + (p.rows[tokens.first] * p.heads + head) * size;
  if (p.positions[tokens.first] == 0) std::fill_n(state, size, 0.f);
  AdvanceStrips(p, tokens, head, 0, state);
}

}  // namespace deltas
