// The C++ kernels against plain loops in double, on real threads and without Python, so that the
// sanitizers and an emulator can run them. Every array has exactly its size, for AddressSanitizer.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <thread>
#include <vector>

#include "kernels/cpu/attention.h"
#include "kernels/cpu/matmul.h"

namespace maxtext {
namespace {

std::mt19937 generator(0);
int failures = 0;

int Below(int bound) { return generator() % bound; }

// float32 or bfloat16 values, random at first: multiples of 1 / `steps` from -2 to 2.
class Array {
 public:
  Array(int64_t count, Dtype dtype, int steps = 1000)
      : width_(dtype == Dtype::kFloat32 ? 4 : 2), bytes_(count * width_) {
    for (int64_t i = 0; i < count; ++i) {
      const float value = (Below(4 * steps + 1) - 2 * steps) / float(steps);
      std::memcpy(&bytes_[i * width_], reinterpret_cast<const char*>(&value) + 4 - width_, width_);
    }
  }
  double operator[](int64_t i) const {
    float value = 0;
    std::memcpy(reinterpret_cast<char*>(&value) + 4 - width_, &bytes_[i * width_], width_);
    return value;
  }
  bool operator==(const Array& other) const { return bytes_ == other.bytes_; }
  void* data() { return bytes_.data(); }
  float* floats() { return static_cast<float*>(data()); }
  double tolerance() const { return width_ == 4 ? 2e-5 : 3e-2; }

 private:
  int width_;
  std::vector<char> bytes_;
};

void Expect(bool holds, const char* what) {
  if (!holds) ++failures, std::printf("FAILED: %s\n", what);
}

void ExpectNear(const Array& ours, const std::vector<double>& exact, const char* what) {
  bool near = true;
  for (size_t i = 0; i < exact.size(); ++i) {
    near &= std::abs(ours[i] - exact[i]) <= ours.tolerance() * (1 + std::abs(exact[i]));
  }
  Expect(near, what);
}

void Run(const std::shared_ptr<Pass>& pass, int count) {
  std::vector<std::thread> threads;
  for (int i = 0; i < count; ++i) threads.emplace_back([&] { pass->Work(); });
  for (std::thread& thread : threads) thread.join();
}

// The output, d_q, d_k, d_v and the log-sum-exp.
std::vector<std::vector<double>> ExactAttention(const Problem& p, const Array& q, const Array& k,
                                                const Array& v, const Array& d_out,
                                                const Array& d_logsumexp) {
  std::vector<double> d_q(p.QueryIndex(p.batch, 0, 0)), d_k(p.KeyIndex(p.batch, 0, 0));
  std::vector<double> out(p.OutputIndex(p.batch, 0, 0)), d_v(p.ValueIndex(p.batch, 0, 0));
  std::vector<double> logsumexp(p.StatisticIndex(p.batch, 0, 0));
  for (int64_t at = 0; at < p.QueryIndex(p.batch, 0, 0); at += p.head_size) {
    const int64_t head = at / p.head_size % p.heads, token = at / p.head_size / p.heads;
    const int64_t row = token / p.queries, position = p.offset[row] + token % p.queries;
    const int64_t own = p.OutputIndex(row, token % p.queries, head);
    std::vector<double> weight(position + 1), gradient(position + 1), slope(position + 1, p.scale);
    double total = 0, mean = 0;
    for (int64_t j = 0; j <= position; ++j) {
      if (position >= p.mask[row * p.keys + j]) continue;
      if (p.depths && p.depths[row * p.keys + position] - p.depths[row * p.keys + j] >= p.window)
        continue;
      const int64_t key = p.KeyIndex(row, j, head / p.group());
      const int64_t value = p.ValueIndex(row, j, head / p.group());
      double score = 0;
      for (int i = 0; i < p.head_size; ++i) score += q[at + i] * k[key + i] * p.scale;
      for (int i = 0; i < p.value_size; ++i) gradient[j] += d_out[own + i] * v[value + i];
      if (p.soft_cap) {
        slope[j] /= std::pow(std::cosh(score / p.soft_cap), 2);
        score = p.soft_cap * std::tanh(score / p.soft_cap);
      }
      total += weight[j] = std::exp(score);
      mean += weight[j] * gradient[j];
    }
    const int64_t statistic = p.StatisticIndex(row, token % p.queries, head);
    logsumexp[statistic] = std::log(total);
    for (int64_t j = 0; j <= position; ++j) {
      const int64_t key = p.KeyIndex(row, j, head / p.group());
      const int64_t value = p.ValueIndex(row, j, head / p.group());
      const double share = weight[j] / total;
      const double d_score =
          share * (gradient[j] - mean / total + d_logsumexp[statistic]) * slope[j];
      for (int i = 0; share > 0 && i < p.value_size; ++i) {
        out[own + i] += share * v[value + i], d_v[value + i] += share * d_out[own + i];
      }
      for (int i = 0; share > 0 && i < p.head_size; ++i) {
        d_q[at + i] += d_score * k[key + i], d_k[key + i] += d_score * q[at + i];
      }
    }
  }
  return {out, d_q, d_k, d_v, logsumexp};
}

// The pairs of one tile that the parts hold, each as often as it is held.
std::vector<int> Held(const Parts& parts) {
  std::vector<int> held(kTileSize);
  for (const Part& part : parts) {
    for (int query = part.first_query; query < part.first_query + part.queries; ++query) {
      for (int key = part.first_key; key < part.first_key + part.keys; ++key) {
        ++held[query * kTile + key];
      }
    }
  }
  return held;
}

// Two documents in one tile. Both cuts hold each visible pair once, and no pair that is a whole
// strip away from the triangles.
void CheckParts(int second_document) {
  std::vector<int32_t> mask(kTile, kTile);
  std::fill_n(mask.begin(), second_document, second_document);
  const int32_t offset = 0;
  Problem p{1, kTile, kTile, 1, 1, 1};
  p.mask = mask.data(), p.offset = &offset;
  const Schedule schedule(p);
  for (const Parts& parts : {schedule.CutByQueries(0, 0, 0), schedule.CutByKeys(0, 0, 0)}) {
    const std::vector<int> held = Held(parts);
    bool whole = true, tight = true;
    for (int at = 0; at < kTileSize; ++at) {
      const int query = at / kTile, key = at % kTile;
      if (key <= query && query < mask[key]) whole &= held[at] == 1;
      const bool far = query >= second_document + kStrip && key < second_document - kStrip;
      if (key >= query + kStrip || far) tight &= held[at] == 0;
    }
    Expect(whole, "the parts hold each visible pair once");
    Expect(tight, "the parts leave out what is far from any visible pair");
  }
}

void CheckAttention(Problem p, int reach, int value_size = 0, float soft_cap = 0, int window = 0) {
  if (value_size) p.value_size = value_size;
  p.soft_cap = soft_cap, p.window = window;
  const int64_t like_q = p.QueryIndex(p.batch, 0, 0), like_k = p.KeyIndex(p.batch, 0, 0);
  Array q(like_q, p.dtype), k(like_k, p.dtype), v(p.ValueIndex(p.batch, 0, 0), p.dtype),
      d_out(p.OutputIndex(p.batch, 0, 0), p.dtype);
  Array d_logsumexp(p.StatisticIndex(p.batch, 0, 0), Dtype::kFloat32);
  std::vector<int32_t> mask(p.batch * p.keys), offset(p.batch);
  for (size_t i = 0; i < mask.size(); ++i) {
    mask[i] = std::min<int64_t>(p.keys, i % p.keys + 1 + Below(reach));
  }
  for (int32_t& first : offset) first = Below(p.keys - p.queries + 1);
  std::vector<int32_t> depths(window ? mask.size() : 0);
  for (size_t i = 1; i < depths.size(); ++i) {  // Runs that each start at some lesser depth.
    depths[i] = Below(100) ? depths[i - 1] + 1 : Below(depths[i - 1] + 1);
  }
  if (window) p.depths = depths.data();
  p.scale = 1 / std::sqrt(p.head_size);
  p.q = q.data(), p.k = k.data(), p.v = v.data(), p.mask = mask.data(), p.offset = offset.data();
  Expect(FindError(p).empty(), "a sound problem has no error");
  const auto exact = ExactAttention(p, q, k, v, d_out, d_logsumexp);

  for (const std::string& name : InstructionSets()) {
    const auto compute = [&](int threads) {
      std::vector<Array> r = {d_out, q, k, v, d_logsumexp};
      std::vector<float> sum(like_q);
      const Kernels& kernels = *FindKernels(name);
      Run(Plan(p, ForwardArrays{r[0].data(), r[4].floats()}, kernels, threads), threads);
      const BackwardArrays arrays{r[0].data(), r[4].floats(), d_out.data(), d_logsumexp.floats(),
                                  r[1].data(), r[2].data(),   r[3].data(),  sum.data()};
      Run(Plan(p, arrays, kernels, threads), threads);
      return r;
    };
    const std::vector<Array> results = compute(1);
    for (int i = 0; i < 4; ++i) ExpectNear(results[i], exact[i], "attention is right");
    ExpectNear(results[4], exact[4], "the log-sum-exp is right");
    Expect(results == compute(5), "attention has the same bits on five threads");
  }
  if (window) {
    depths.back() = -1;
    Expect(!FindError(p).empty(), "a negative depth is an error");
    depths.back() = 0;
  }
  mask.back() = p.keys + 1;
  Expect(!FindError(p).empty(), "a mask that points past the keys is an error");
}

// Returns x as a matmul of this dtype reads it.
double ReadAs(Dtype dtype, float x) {
  if (dtype == Dtype::kFloat32 || x == 0) return x;
  const double unit = std::ldexp(1.0, std::ilogb(x) - 7);
  return std::nearbyint(x / unit) * unit;
}

// b's rows are longer than the matmul reads, as when it is one layer of a stack.
void CheckMatmul(Matmul p, Dtype b_dtype) {
  const int64_t a_stride = p.transpose_a ? p.m : p.k, b_stride = (p.transpose_b ? p.k : p.n) + 3;
  const int steps = p.k > 200 ? 8 : 1000;  // Long sums of eighths are exact in float32.
  Array a(p.m * p.k, p.dtype, steps), b((p.transpose_b ? p.n : p.k) * b_stride - 3, b_dtype, steps);
  Array before(p.m * p.n, p.c_dtype);
  p.a = {a.data(), a_stride, p.dtype}, p.b = {b.data(), b_stride, b_dtype};
  std::vector<double> exact(p.m * p.n), column(p.k);
  for (int64_t j = 0; j < p.n; ++j) {
    for (int64_t x = 0; x < p.k; ++x) {
      column[x] = ReadAs(p.dtype, b[p.transpose_b ? j * b_stride + x : x * b_stride + j]);
    }
    for (int64_t i = 0; i < p.m; ++i) {
      double& sum = exact[i * p.n + j] = p.accumulate ? before[i * p.n + j] : 0;
      for (int64_t x = 0; x < p.k; ++x) {
        sum += a[p.transpose_a ? x * a_stride + i : i * a_stride + x] * column[x];
      }
    }
  }
  for (const std::string& name : InstructionSets()) {
    const auto compute = [&](int threads) {
      Array c = before;
      p.c = c.data();
      Run(Plan(p, *FindKernels(name), threads), threads);
      return c;
    };
    const Array result = compute(1);
    ExpectNear(result, exact, "the matmul is right");
    Expect(result == compute(5), "the matmul has the same bits on five threads");
  }
}

// Each group's result has the bits of its own plain matmul. All else is zero.
void CheckGroups(Matmul p, const std::vector<int32_t>& sizes) {
  const int64_t groups = sizes.size(), size = ByteSize(p.dtype);
  const int64_t stride = (p.transpose_a ? p.m : p.k) * p.n;
  Array a(p.m * p.k, p.dtype), b(p.transpose_a ? p.k * p.n : groups * stride, p.dtype);
  const int64_t results = p.transpose_a ? groups * stride : p.m * p.n;
  p.a = {a.data(), p.transpose_a ? p.m : p.k, p.dtype};
  p.b = {b.data(), p.transpose_b ? p.k : p.n, p.dtype};
  for (const std::string& name : InstructionSets()) {
    Array expected(results, p.dtype);
    std::memset(expected.data(), 0, results * size);
    for (int64_t group = 0, row = 0; group < groups; row += sizes[group++]) {
      Matmul own = p;
      (p.transpose_a ? own.k : own.m) = sizes[group];
      own.a.data = (char*)a.data() + row * p.a.stride * size;
      own.b.data = (char*)b.data() + (p.transpose_a ? row * p.n : group * stride) * size;
      own.c = (char*)expected.data() + (p.transpose_a ? group * stride : row * p.n) * size;
      if (sizes[group]) Run(Plan(own, *FindKernels(name), 1), 1);
    }
    for (const int threads : {1, 5}) {
      Array c(results, p.dtype);
      p.c = c.data();
      Run(Plan(GroupedMatmul{p, groups, sizes.data(), stride}, *FindKernels(name), threads),
          threads);
      Expect(c == expected, "each group has the bits of its own matmul");
    }
  }
}

}  // namespace
}  // namespace maxtext

int main() {
  using namespace maxtext;
  for (const std::string& name : InstructionSets()) std::printf("checking %s\n", name.c_str());
  for (int first = 0; first < kTile; ++first) CheckParts(first);
  for (const Dtype dtype : {Dtype::kFloat32, Dtype::kBfloat16}) {
    CheckAttention({1, 1, 1, 1, 1, 1, dtype}, 1);
    CheckAttention({2, 70, 131, 4, 2, 37, dtype}, 1000);
    CheckAttention({1, 130, 130, 2, 1, 256, dtype}, 100);
    CheckAttention({1, 500, 500, 2, 1, 5, dtype}, 5000);   // Many tasks take turns on one head.
    CheckAttention({1, 2100, 2100, 4, 4, 3, dtype}, 150);  // Blocks of the greatest size.
    // Narrow values, caps and windows.
    CheckAttention({2, 70, 131, 2, 1, 192, dtype}, 1000, 127);
    CheckAttention({2, 70, 131, 4, 2, 37, dtype}, 1000, 5, 1.5f, 9);
    CheckAttention({1, 700, 750, 2, 1, 5, dtype}, 5000, 0, 50, 100);
    CheckAttention({1, 200, 200, 1, 1, 5, dtype}, 5000, 0, 0, 1);
    for (int flags = 0; flags < 32; ++flags) {
      const Dtype c_dtype = flags & 8 ? Dtype::kBfloat16 : Dtype::kFloat32;
      const Dtype b_dtype = flags & 16 ? Dtype::kBfloat16 : Dtype::kFloat32;
      const auto check = [&](int64_t m, int64_t n, int64_t k) {
        CheckMatmul({m, n, k, bool(flags & 1), bool(flags & 2), bool(flags & 4), dtype, c_dtype},
                    b_dtype);
      };
      check(1 + Below(100), 1 + Below(150), 1 + Below(70));
      check(1 + Below(8), 1 + Below(20), 1200 + Below(1300));  // Several steps of k.
    }
    for (const std::vector<int32_t>& sizes : {std::vector{0, 650, 1, 0, 30}, {0, 0}, {1, 699}}) {
      CheckGroups({700, 70, 19, false, false, false, dtype, dtype}, sizes);
      CheckGroups({700, 19, 70, false, true, false, dtype, dtype}, sizes);
      CheckGroups({53, 70, 700, true, false, false, dtype, dtype}, sizes);
    }
    CheckMatmul({7, 1600, 1200, false, true, false, dtype, dtype}, dtype);  // Several panels.
    CheckMatmul({1200, 1, 1200, true, false, false, dtype, dtype}, dtype);  // The most rows.
  }
  std::printf("%d checks failed\n", failures);
  return failures > 0;
}
