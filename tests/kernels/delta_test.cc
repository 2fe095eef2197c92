// The C++ kernels of the delta net against plain loops in double, on real threads and without
// Python, so that the sanitizers and an emulator can run them. Every array has exactly its size.
#include "kernels/cpu/delta.h"

#include <array>
#include <cstdio>
#include <random>

namespace maxtext::delta {
namespace {

using Doubles = std::vector<double>;
using Floats = std::vector<float>;
constexpr int kRows = 2, kLength = 150;
std::mt19937 generator(0);
int failures = 0;

Floats Random(int64_t count, float low, float high) {
  Floats values(count);
  for (float& value : values) value = std::uniform_real_distribution<float>(low, high)(generator);
  return values;
}

// A token leaves the chain for one of its ancestors, or starts a tree, once in 25 times.
std::vector<int32_t> RandomParents() {
  std::vector<int32_t> parents, path;
  for (int i = 0; i < kRows * kLength; ++i) {
    if (i % kLength == 0) path.clear();
    if (generator() % 25 == 0) path.resize(generator() % (path.size() + 1));
    parents.push_back(path.empty() ? -1 : path.back());
    path.push_back(i % kLength);
  }
  return parents;
}

void Run(const std::shared_ptr<Pass>& pass) {
  std::thread other([&] { pass->Work(); });
  pass->Work();
  other.join();
}

template <size_t kCount>
std::array<Doubles, kCount> Widened(const std::array<Floats, kCount>& arrays) {
  std::array<Doubles, kCount> wide;
  for (size_t i = 0; i < kCount; ++i) wide[i].assign(arrays[i].begin(), arrays[i].end());
  return wide;
}

bool IsClose(const Floats& result, const Doubles& expected) {
  const auto is_close = [](float a, double b) { return std::abs(a - b) < 1e-5; };
  return std::equal(result.begin(), result.end(), expected.begin(), is_close);
}

// Compares a result with formula(inputs), and each gradient with its slope in a random direction.
template <size_t kCount, class Formula>
void Compare(const char* what, const std::array<Floats, kCount>& inputs, const Floats& result,
             const Floats& d_result, const std::array<Floats, kCount>& gradients, Formula formula) {
  const std::array<Doubles, kCount> exact = Widened(inputs);
  const Doubles expected = formula(exact);
  bool holds = IsClose(result, expected);
  for (size_t i = 0; i < kCount; ++i) {
    constexpr double kStep = 1e-8;
    const Floats direction = Random(inputs[i].size(), -1, 1);
    std::array<Doubles, kCount> moved = exact;
    double ours = 0, size = 0, slope = 0;
    for (size_t j = 0; j < direction.size(); ++j) {
      moved[i][j] += kStep * direction[j];
      ours += gradients[i][j] * direction[j], size += gradients[i][j] * gradients[i][j];
    }
    const Doubles changed = formula(moved);
    for (size_t j = 0; j < result.size(); ++j) slope += (changed[j] - expected[j]) * d_result[j];
    holds &= std::abs(ours - slope / kStep) < 1e-4 * std::sqrt(size);
  }
  if (!holds) ++failures, std::printf("FAILED: %s\n", what);
}

Doubles PlainRule(const Rule& p, const std::array<Doubles, 5>& tokens) {
  const auto& [queries, keys, values, log_decays, rates] = tokens;
  const int dk = p.key_size, dv = p.value_size;
  Doubles outputs(values.size());
  std::vector<Doubles> states(kRows * kLength);
  for (int head = 0; head < p.heads; ++head) {
    for (int token = 0; token < kRows * kLength; ++token) {
      const int parent = p.parents[token], own = token * p.heads + head;
      const int key = (token * p.key_heads + head / (p.heads / p.key_heads)) * dk;
      Doubles state = parent < 0 ? Doubles(dk * dv) : states[token - token % kLength + parent];
      const double decay = std::exp(log_decays[own]);
      for (int j = 0; j < dv; ++j) {
        double update = values[own * dv + j];
        for (int i = 0; i < dk; ++i) update -= keys[key + i] * (state[i * dv + j] *= decay);
        for (int i = 0; i < dk; ++i) {
          state[i * dv + j] += rates[own] * keys[key + i] * update;
          outputs[own * dv + j] += queries[key + i] * state[i * dv + j];
        }
      }
      states[token] = std::move(state);
    }
  }
  return outputs;
}

void CheckRule(const Kernels& kernels, int key_heads, int heads, int dk, int dv) {
  const std::vector<int32_t> parents = RandomParents();
  const int count = kRows * kLength;
  const float most = 1 / std::sqrt(dk);
  const std::array<Floats, 5> in = {Random(count * key_heads * dk, -most, most),
                                    Random(count * key_heads * dk, -most, most),
                                    Random(count * heads * dv, -1, 1),
                                    Random(count * heads, -0.05, 0), Random(count * heads, 0, 1)};
  std::array<Floats, 5> d = in;
  Floats outputs(in[2].size()), d_outputs = Random(outputs.size(), -1, 1);
  Rule forward{kRows, kLength, key_heads, heads, dk, dv, parents.data(), {}};
  forward.tokens = {in[0].data(), in[1].data(), in[2].data(), in[3].data(), in[4].data()};
  Rule backward = forward;
  forward.outputs = outputs.data(), backward.d_outputs = d_outputs.data();
  backward.gradients = {d[0].data(), d[1].data(), d[2].data(), d[3].data(), d[4].data()};
  Run(Plan(forward, kernels));
  Run(Plan(backward, kernels));
  Compare("the rule", in, outputs, d_outputs, d, [&](auto& x) { return PlainRule(forward, x); });
}

// The rows of the forest are chains here, which come in two calls, among padding.
void CheckAdvance(const Kernels& kernels, int dk, int dv) {
  constexpr int kCount = kRows * kLength, kHeads = 2, kCut = 200, kEnd = kCount - 3;
  std::vector<int32_t> parents(kCount), rows(kCount), positions(kCount);
  for (int i = 0; i < kCount; ++i) {
    positions[i] = i % kLength, parents[i] = positions[i] - 1;
    rows[i] = i < kEnd ? 1 - i / kLength : -1;
  }
  const float most = 1 / std::sqrt(dk);
  const std::array<Floats, 5> in = {
      Random(kCount * dk, -most, most), Random(kCount * dk, -most, most),
      Random(kCount * kHeads * dv, -1, 1), Random(kCount * kHeads, -0.05, 0),
      Random(kCount * kHeads, 0, 1)};
  Floats states(kRows * kHeads * dk * dv, NAN), outputs(in[2].size(), NAN);
  for (const auto& [first, end] : {std::pair{0, kCut}, {kCut, kCount}}) {
    const int gate = first * kHeads;
    const Tokens<const float> tokens{&in[0][first * dk], &in[1][first * dk], &in[2][gate * dv],
                                     &in[3][gate], &in[4][gate]};
    Run(Advance{end - first, 1, kHeads, dk, dv, &rows[first], &positions[first], tokens,
                states.data(), &outputs[gate * dv]},
        kernels, 2);
  }
  Doubles expected =
      PlainRule({kRows, kLength, 1, kHeads, dk, dv, parents.data(), {}}, Widened(in));
  std::fill(expected.begin() + kEnd * kHeads * dv, expected.end(), 0);
  if (!IsClose(outputs, expected)) ++failures, std::printf("FAILED: decoding\n");
}

void CheckConvolution(const Kernels& kernels, int channels, int taps) {
  const std::vector<int32_t> parents = RandomParents();
  const std::array<Floats, 2> in = {Random(kRows * kLength * channels, -1, 1),
                                    Random(taps * channels, -1, 1)};
  std::array<Floats, 2> d = {in[0], Floats(taps * channels)};
  Floats y(in[0].size()), d_y = Random(y.size(), -1, 1), of_rows(kRows * taps * channels);
  Convolution forward{kRows, kLength, channels, taps, parents.data(), in[0].data(), in[1].data()};
  Convolution backward = forward;
  forward.y = y.data();
  backward.d_y = d_y.data(), backward.d_x = d[0].data(), backward.d_filters = of_rows.data();
  Run(Plan(forward, kernels));
  Run(Plan(backward, kernels));
  for (size_t i = 0; i < of_rows.size(); ++i) d[1][i % d[1].size()] += of_rows[i];
  Compare("the convolution", in, y, d_y, d, [&](const std::array<Doubles, 2>& x) {
    Doubles sums(y.size());
    for (size_t i = 0; i < sums.size(); ++i) {
      const int channel = i % channels, first = i / channels / kLength * kLength;
      for (int tap = taps - 1, at = i / channels - first; tap >= 0 && at >= 0; --tap) {
        sums[i] += x[0][(first + at) * channels + channel] * x[1][tap * channels + channel];
        at = parents[first + at];
      }
    }
    return sums;
  });
}

}  // namespace
}  // namespace maxtext::delta

int main() {
  using namespace maxtext::delta;
  for (const std::string& name : maxtext::InstructionSets()) {
    std::printf("checking %s\n", name.c_str());
    const Kernels& kernels = maxtext::FindKernels(name)->delta;
    CheckRule(kernels, 2, 4, 3, 5);
    CheckRule(kernels, 1, 1, 70, 65);
    CheckAdvance(kernels, 5, 243);
    CheckConvolution(kernels, 515, 4);
    CheckConvolution(kernels, 1, 1);
  }
  std::printf("%d checks failed\n", failures);
  return failures > 0;
}
