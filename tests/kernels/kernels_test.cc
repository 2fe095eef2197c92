// The C++ kernels against plain loops in double, on real threads and without Python, so that the
// sanitizers and an emulator can run them. Every array has exactly its size, for AddressSanitizer.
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

// float32 or bfloat16 values, random at first.
class Array {
 public:
  Array(int64_t count, Dtype dtype)
      : width_(dtype == Dtype::kFloat32 ? 4 : 2), bytes_(count * width_) {
    for (int64_t i = 0; i < count; ++i) {
      const float value = (Below(4001) - 2000) / 1000.f;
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
  std::vector<double> out(p.QueryIndex(p.batch, 0, 0)), d_k(p.KeyIndex(p.batch, 0, 0));
  std::vector<double> d_q = out, d_v = d_k, logsumexp(p.StatisticIndex(p.batch, 0, 0));
  for (int64_t at = 0; at < p.QueryIndex(p.batch, 0, 0); at += p.head_size) {
    const int64_t head = at / p.head_size % p.heads, token = at / p.head_size / p.heads;
    const int64_t row = token / p.queries, position = p.offset[row] + token % p.queries;
    std::vector<double> weight(position + 1), gradient(position + 1);
    double total = 0, mean = 0;
    for (int64_t j = 0; j <= position; ++j) {
      if (position >= p.mask[row * p.keys + j]) continue;
      const int64_t key = p.KeyIndex(row, j, head / p.group());
      double score = 0;
      for (int i = 0; i < p.head_size; ++i) {
        score += q[at + i] * k[key + i], gradient[j] += d_out[at + i] * v[key + i];
      }
      total += weight[j] = std::exp(score * p.scale);
      mean += weight[j] * gradient[j];
    }
    const int64_t statistic = p.StatisticIndex(row, token % p.queries, head);
    logsumexp[statistic] = std::log(total);
    for (int64_t j = 0; j <= position; ++j) {
      const int64_t key = p.KeyIndex(row, j, head / p.group());
      const double share = weight[j] / total;
      const double d_score =
          share * (gradient[j] - mean / total + d_logsumexp[statistic]) * p.scale;
      for (int i = 0; share > 0 && i < p.head_size; ++i) {
        out[at + i] += share * v[key + i], d_v[key + i] += share * d_out[at + i];
        d_q[at + i] += d_score * k[key + i], d_k[key + i] += d_score * q[at + i];
      }
    }
  }
  return {out, d_q, d_k, d_v, logsumexp};
}

void CheckAttention(Problem p, int reach) {
  const int64_t like_q = p.QueryIndex(p.batch, 0, 0), like_k = p.KeyIndex(p.batch, 0, 0);
  Array q(like_q, p.dtype), k(like_k, p.dtype), v(like_k, p.dtype), d_out(like_q, p.dtype);
  Array d_logsumexp(p.StatisticIndex(p.batch, 0, 0), Dtype::kFloat32);
  std::vector<int32_t> mask(p.batch * p.keys), offset(p.batch);
  for (size_t i = 0; i < mask.size(); ++i) {
    mask[i] = std::min<int64_t>(p.keys, i % p.keys + 1 + Below(reach));
  }
  for (int32_t& first : offset) first = Below(p.keys - p.queries + 1);
  p.scale = 1 / std::sqrt(p.head_size);
  p.q = q.data(), p.k = k.data(), p.v = v.data(), p.mask = mask.data(), p.offset = offset.data();
  Expect(FindError(p).empty(), "a sound problem has no error");
  const auto exact = ExactAttention(p, q, k, v, d_out, d_logsumexp);

  for (const std::string& name : InstructionSets()) {
    const auto compute = [&](int threads) {
      std::vector<Array> r = {q, q, k, k, d_logsumexp};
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
  mask.back() = p.keys + 1;
  Expect(!FindError(p).empty(), "a mask that points past the keys is an error");
}

void CheckMatmul(Matmul p) {
  Array a(p.m * p.k, p.dtype), b(p.k * p.n, p.dtype), before(p.m * p.n, p.c_dtype);
  p.a = a.data(), p.b = b.data();
  std::vector<double> exact(p.m * p.n);
  for (int64_t at = 0; at < p.m * p.n; ++at) {
    const int64_t i = at / p.n, j = at % p.n;
    exact[at] = p.accumulate ? before[at] : 0;
    for (int64_t x = 0; x < p.k; ++x) {
      exact[at] += a[p.transpose_a ? x * p.m + i : i * p.k + x] *
                   b[p.transpose_b ? j * p.k + x : x * p.n + j];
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

}  // namespace
}  // namespace maxtext

int main() {
  using namespace maxtext;
  for (const std::string& name : InstructionSets()) std::printf("checking %s\n", name.c_str());
  for (const Dtype dtype : {Dtype::kFloat32, Dtype::kBfloat16}) {
    CheckAttention({1, 1, 1, 1, 1, 1, dtype}, 1);
    CheckAttention({2, 70, 131, 4, 2, 37, dtype}, 1000);
    CheckAttention({1, 130, 130, 2, 1, 256, dtype}, 100);
    CheckAttention({1, 500, 500, 2, 1, 5, dtype}, 5000);   // Many tasks take turns on one head.
    CheckAttention({1, 2100, 2100, 4, 4, 3, dtype}, 150);  // Blocks of the greatest size.
    for (int flags = 0; flags < 16; ++flags) {
      const int64_t m = 1 + Below(150), n = 1 + Below(150), k = 1 + Below(140);
      const Dtype c_dtype = flags & 8 ? Dtype::kBfloat16 : Dtype::kFloat32;
      CheckMatmul({m, n, k, bool(flags & 1), bool(flags & 2), bool(flags & 4), dtype, c_dtype});
    }
  }
  CheckMatmul({767, 760, 3, false, true, false, Dtype::kFloat32, Dtype::kFloat32});
  std::printf("%d checks failed\n", failures);
  return failures > 0;
}
