// From dots to scores, for both passes: the cap, the scale and the mask. Included by each isa_*.cc.

// Replaces the first rows and columns of a tile of dots with tanh(factor * dots).
void Cap(int rows, int columns, float factor, float* dots) {
  for (int row = 0; row < rows; ++row) {
    for (int at = row * kTile; at < row * kTile + columns; at += kLanes) {
      Store(dots + at, Tanh(Load(dots + at) * factor));
    }
  }
}

// Caps a tile of dots if the problem has a cap. Returns what they are then scaled by.
INLINE float CapAndUnit(const Problem& p, int rows, int columns, float* dots) {
  if (!p.soft_cap) return p.scale;
  Cap(rows, columns, p.scale / p.soft_cap, dots);
  return p.soft_cap;
}

// Scores are scaled, and not the queries, which in bfloat16 would be rounded again.
// Adding 0 keeps the product from fusing with a later subtraction. So both passes round a score
// alike, and a query's greatest score minus its maximum is 0, however large it is.
INLINE Vec Scaled(Vec dots, float unit) { return dots * unit + 0.f; }

// One side of the pairs in a vector of scores: kLanes tokens, or one token in all lanes.
struct Queries {
  Ints position, floor;
};
struct Keys {
  Ints index, end, depth;
};

// Returns the scores, with -inf for those that are not seen.
template <TileKind kKind>
INLINE Vec Masked(Vec scores, Queries queries, Keys keys) {
  Ints visible = (keys.index <= queries.position) & (queries.position < keys.end);
  if (kKind == TileKind::kWindowed) visible &= keys.depth >= queries.floor;
  return visible ? scores : Splat(-std::numeric_limits<float>::infinity());
}
