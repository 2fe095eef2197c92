// The convolution along each token's path, and its gradients. Included by each isa_*.cc.
namespace deltas {

inline void Convolve(const delta::Convolution& p, int64_t row, Span channels) {
  const int width = channels.count;
  const int32_t* const parents = p.parents + row * p.length;
  const auto line = [&](const float* array, int64_t index) {
    return rowwise::Line<float>{const_cast<float*>(array) + index * p.channels + channels.first,
                                width};
  };
  const auto add_product = [&](auto to, auto a, auto b) {
    for (int i = 0; i < width; i += kLanes) to.Set(i, to[i] + a[i] * b[i]);
  };
  for (int64_t tap = 0; p.d_filters && tap < p.taps; ++tap) {
    std::fill_n(line(p.d_filters, row * p.taps + tap).first, width, 0.f);
  }
  for (int64_t token = 0; token < p.length; ++token) {
    const int64_t own = row * p.length + token;
    std::fill_n(line(p.y ? p.y : p.d_x, own).first, width, 0.f);
    int64_t ancestor = token;
    for (int64_t tap = p.taps - 1; tap >= 0 && ancestor >= 0; --tap, ancestor = parents[ancestor]) {
      const int64_t other = row * p.length + ancestor;
      if (p.y) {
        add_product(line(p.y, own), line(p.x, other), line(p.filters, tap));
      } else {
        add_product(line(p.d_x, other), line(p.d_y, own), line(p.filters, tap));
        add_product(line(p.d_filters, row * p.taps + tap), line(p.d_y, own), line(p.x, other));
      }
    }
  }
}

}  // namespace deltas
