// The C++ kernels of decoding against plain loops in double, on real threads and without Python, so
// that the sanitizers and an emulator can run them. Every array has exactly its size.
#include "kernels/cpu/decode.h"

#include <chrono>
#include <cstdio>
#include <random>

#include "kernels/cpu/team.h"

namespace maxtext::decode {
namespace {

std::mt19937 generator(0);
int failures = 0;

int Below(int bound) { return generator() % bound; }

void Expect(bool holds, const char* what) {
  if (!holds) ++failures, std::printf("FAILED: %s\n", what);
}

// Multiples of 1/64 between -2 and 2, which bfloat16 holds exactly.
std::vector<float> Random(int64_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = (Below(255) - 127) / 64.f;
  return values;
}

// In int8, the values are 64 times as large.
std::vector<char> Stored(const std::vector<float>& values, Storage storage) {
  const int width = BytesOf(storage);
  std::vector<char> bytes(values.size() * width);
  for (size_t i = 0; i < values.size(); ++i) {
    std::memcpy(&bytes[i * width], reinterpret_cast<const char*>(&values[i]) + 4 - width, width);
    if (storage == Storage::kInt8) bytes[i] = static_cast<int8_t>(64 * values[i]);
  }
  return bytes;
}

void CheckProduct(int64_t m, int64_t n, int64_t runs, int64_t run, Storage storage, Layout layout) {
  const int64_t k = runs * run, gap = 3;
  const auto index = [&](int64_t i, int64_t j) {
    if (layout == Layout::kKernel) return (i / run * (run + gap) + i % run) * n + j;
    return layout == Layout::kTable ? j * k + i : (j / kPanel * k + i) * kPanel + j % kPanel;
  };
  const int64_t columns = layout == Layout::kPanels ? CeilDiv(n, kPanel) * kPanel : n;
  // Thirds are not exact, so the order of a sum shows in its bits.
  std::vector<float> x = Random(m * k), w = Random(index(k - 1, columns - 1) + 1);
  for (float& value : x) value /= storage == Storage::kInt8 ? 3 * 64 : 3;
  const std::vector<char> stored = Stored(w, storage);
  for (const std::string& name : InstructionSets()) {
    const auto compute = [&](int64_t first, int64_t rows, int threads) {
      std::vector<float> y(rows * n);
      const Product p{
          rows,          n,       k, storage, layout, run, (run + gap) * n, n, &x[first * k],
          stored.data(), y.data()};
      Run({p}, FindKernels(name)->decode, threads);
      return y;
    };
    const std::vector<float> y = compute(0, m, 1);
    bool near = true;
    for (int64_t at = 0; at < m * n; ++at) {
      double exact = 0;
      for (int64_t i = 0; i < k; ++i) exact += double{x[at / n * k + i]} * w[index(i, at % n)];
      near &= std::abs(y[at] - exact * (storage == Storage::kInt8 ? 64 : 1)) < 1e-4;
    }
    Expect(near, "the product is right");
    Expect(y == compute(0, m, 5), "the product has the same bits on five threads");
    const int row = Below(m);
    const std::vector<float> alone = compute(row, 1, 2);
    Expect(std::equal(alone.begin(), alone.end(), &y[row * n]), "a row has the same bits alone");
  }
}

// A prompt of `shared` tokens, and `rows` continuations of `own` tokens that share its full pages.
void CheckAttention(PagedAttention p, int shared, int rows, int own) {
  const int length = shared + own, width = p.heads * p.head_size;
  const int kv_width = p.kv_heads * p.head_size, full = shared / kPage;
  p.table_size = CeilDiv(length, kPage), p.pages = rows * p.table_size, p.scale = 0.2f;
  const auto q = Random(rows * length * width), k = Random(rows * length * kv_width);
  const auto v = Random(k.size());
  const auto id = [&](int row, int position) {
    return (position < shared ? 0 : row) * length + position;
  };
  const auto exact = [&](int row, int position, int head) {
    const int kv_head = head / p.group(), size = p.head_size;
    std::vector<double> out(size);
    double total = p.sinks ? std::exp(double{p.sinks[head]}) : 0;
    for (int j = p.window ? std::max<int>(0, position + 1 - p.window) : 0; j <= position; ++j) {
      const int query = id(row, position) * width + head * size;
      const int key = id(row, j) * kv_width + kv_head * size;
      double score = 0;
      for (int i = 0; i < size; ++i) score += q[query + i] * k[key + i];
      score *= p.scale;
      const double weight =
          std::exp(p.soft_cap ? p.soft_cap * std::tanh(score / p.soft_cap) : score);
      total += weight;
      for (int i = 0; i < size; ++i) out[i] += weight * v[key + i];
    }
    for (double& value : out) value /= total;
    return out;
  };
  using Token = std::pair<int, int>;  // A row, and a position.
  for (const std::string& name : InstructionSets()) {
    auto keys = Stored(std::vector<float>(p.pages * kv_width * kPage, NAN), p.storage);
    auto values = keys;
    const auto feed = [&](const std::vector<Token>& tokens, bool separate_rows, int threads) {
      std::vector<float> new_q, new_k, new_v, out(tokens.size() * width, NAN);
      std::vector<int32_t> positions, tables;
      for (const auto& [row, position] : tokens) {
        const int at = id(row, std::max(0, position));
        new_q.insert(new_q.end(), &q[at * width], &q[at * width] + width);
        new_k.insert(new_k.end(), &k[at * kv_width], &k[at * kv_width] + kv_width);
        new_v.insert(new_v.end(), &v[at * kv_width], &v[at * kv_width] + kv_width);
        positions.push_back(position);
        for (int i = 0; i < p.table_size; ++i) tables.push_back(i * rows + (i < full ? 0 : row));
      }
      p.tokens = tokens.size(), p.separate_rows = separate_rows;
      p.q = new_q.data(), p.k = new_k.data(), p.v = new_v.data(), p.out = out.data();
      p.positions = positions.data(), p.tables = tables.data();
      p.keys = keys.data(), p.values = values.data();
      Expect(Check(p).empty(), "the tables are in range");
      Run(p, FindKernels(name)->decode, threads);
      return out;
    };
    // All but the last token of each row are prefilled, and the last ones take a step together.
    std::vector<Token> chunk, step = {{0, -1}};
    for (int row = 0; row < rows; ++row) {
      for (int at = row ? full * kPage : 0; at < length - 1; ++at) chunk.emplace_back(row, at);
      step.emplace_back(rows - 1 - row, length - 1);
    }
    const auto prefilled = feed(chunk, false, 3), stepped = feed(step, true, 3);
    bool near = true;
    const auto compare = [&](Token token, const float* out) {
      const int head = Below(p.heads);
      const std::vector<double> wanted = exact(token.first, token.second, head);
      for (int i = 0; i < p.head_size; ++i) {
        near &= std::abs(out[head * p.head_size + i] - wanted[i]) < 2e-5;
      }
    };
    for (size_t i = 0; i < chunk.size(); ++i) compare(chunk[i], &prefilled[i * width]);
    for (size_t i = 1; i < step.size(); ++i) compare(step[i], &stepped[i * width]);
    Expect(near, "attention is right");
    Expect(std::count(&stepped[0], &stepped[width], 0.f) == width, "an idle row's output is 0");
    Expect(prefilled == feed(chunk, false, 1), "a prefill has the same bits on one thread");
    Expect(stepped == feed(step, false, 1), "a step has the bits of a prefill");
    const auto alone = feed({step[1]}, true, 1);
    Expect(std::equal(alone.begin(), alone.end(), &stepped[width]), "and those of a row alone");
  }
}

// Two callers at once, with pauses in which the team's threads fall asleep.
void CheckTeam() {
  std::atomic<bool> each_once{true};
  const auto call = [&] {
    for (int job = 0; job < 600; ++job) {
      std::vector<int> runs(job % 23);
      RunOnTeam(1 + job % 7, runs.size(), [&](int64_t task, float*) {
        if (task == 0) std::this_thread::yield();
        ++runs[task];
      });
      if (runs != std::vector<int>(runs.size(), 1)) each_once = false;
      if (job % 50 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(2));
    }
  };
  std::thread other(call);
  call();
  other.join();
  Expect(each_once, "the team runs each task once");
}

}  // namespace
}  // namespace maxtext::decode

int main() {
  using namespace maxtext::decode;
  CheckTeam();
  for (const Storage storage : {Storage::kFloat32, Storage::kBfloat16, Storage::kInt8}) {
    for (const Layout layout : {Layout::kKernel, Layout::kTable, Layout::kPanels}) {
      for (int m = 1; m <= 17; ++m) {
        CheckProduct(m, 1 + Below(200), 1 + Below(2), 1 + Below(80), storage, layout);
      }
      CheckProduct(101, 70, 1, 33, storage, layout);
      CheckProduct(2, 2200, 1, 64, storage, layout);
    }
  }
  for (const Storage storage : {Storage::kFloat32, Storage::kBfloat16}) {
    const auto shape = [&](int heads, int kv_heads, int size, int window) {
      PagedAttention p{};
      p.heads = heads, p.kv_heads = kv_heads, p.head_size = size, p.window = window;
      p.storage = storage;
      return p;
    };
    CheckAttention(shape(1, 1, 1, 0), 0, 1, 2);
    CheckAttention(shape(6, 2, 64, 0), 150, 5, 45);
    CheckAttention(shape(2, 2, 37, 70), 128, 3, 65);
    CheckAttention(shape(2, 1, 256, 1), 60, 2, 5);
    CheckAttention(shape(kMaxRows, 1, 3, 0), 64, 2, 2);
    const std::vector<float> sinks = {-30, 0.5f, 3, 30};
    PagedAttention capped = shape(4, 2, 37, 70);
    capped.soft_cap = 1.5f, capped.sinks = sinks.data();
    CheckAttention(capped, 128, 3, 20);
  }
  std::printf("%d checks failed\n", failures);
  return failures > 0;
}
