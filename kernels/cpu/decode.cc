#include "kernels/cpu/decode.h"

#include "kernels/cpu/team.h"

namespace maxtext::decode {
namespace {

constexpr int64_t kRowsInATask = 48;  // Their inputs stay in L2, and their sums in L1.
static_assert(kRowsInATask <= kMaxRows);
// Less work than so many multiply-adds is not worth handing to another thread.
constexpr int64_t kWorkForAThread = 1 << 15;

int ThreadsFor(int64_t multiply_adds, int threads) {
  return std::clamp<int64_t>(multiply_adds / kWorkForAThread, 1, threads);
}

// Returns the columns in each of a product's tasks.
int64_t TaskWidth(const Product& p, int threads) {
  const int64_t panels = CeilDiv(p.n, kPanel);
  if (p.layout != Layout::kKernel) return kPanel * std::clamp<int64_t>(panels / threads / 16, 1, 8);
  // Memory is fastest in long runs, which here go across the columns.
  return kPanel * CeilDiv(panels, threads * CeilDiv(panels, threads * kMaxPanels));
}

// Returns the tokens that are not idle, with those that share pages next to each other.
std::vector<int32_t> SharingOrder(const PagedAttention& p) {
  std::vector<int32_t> order;
  for (int32_t token = 0; token < p.tokens; ++token) {
    if (p.positions[token] >= 0) order.push_back(token);
  }
  if (p.separate_rows) {  // A chunk of prompts is in that order as it comes.
    const auto end = [&](int32_t token) { return p.Table(token) + p.positions[token] / kPage + 1; };
    std::sort(order.begin(), order.end(), [&](int32_t a, int32_t b) {
      return std::lexicographical_compare(p.Table(a), end(a), p.Table(b), end(b));
    });
  }
  return order;
}

// Returns a task for each head of each run of up to `most` tokens that start on the same page.
std::vector<Readers> Tasks(const PagedAttention& p, const std::vector<int32_t>& order,
                           int64_t most) {
  std::vector<Readers> tasks;
  for (int64_t head = 0; head < p.kv_heads; ++head) {
    for (size_t i = 0; i < order.size(); ++i) {
      if (i && tasks.back().count < most && *p.Table(order[i]) == *p.Table(order[i - 1])) {
        ++tasks.back().count;
      } else {
        tasks.push_back({&order[i], 1, head});
      }
    }
  }
  return tasks;
}

}  // namespace

void Run(const std::vector<Product>& products, const Kernels& kernels, int threads) {
  int64_t work = 0, rows = 0;
  for (const Product& p : products) work += p.m * p.n * p.k, rows = std::max(rows, p.m);
  threads = ThreadsFor(work, threads);
  // Where there are several products for each thread, as of experts, none needs to be divided.
  const int sharers = static_cast<int>(products.size()) >= 4 * threads ? 1 : threads;
  std::vector<std::pair<const Product*, Patch>> tasks;
  for (int64_t row = 0; row < rows; row += kRowsInATask) {
    for (const Product& p : products) {
      const int64_t width = TaskWidth(p, p.layout == Layout::kKernel ? sharers : threads);
      for (int64_t column = 0; row < p.m && column < p.n; column += width) {
        const Patch patch{row, std::min(kRowsInATask, p.m - row), column,
                          std::min(width, p.n - column)};
        tasks.emplace_back(&p, patch);
      }
    }
  }
  RunOnTeam(threads, tasks.size(), [&](int64_t task, float* scratch) {
    kernels.multiply(*tasks[task].first, tasks[task].second, scratch);
  });
}

std::string Check(const PagedAttention& p) {
  if (p.head_size < 1 || p.head_size > kMaxHeadSize || p.kv_heads < 1 || p.heads % p.kv_heads ||
      p.group() < 1 || p.group() > kMaxRows || p.window < 0) {
    return "the heads or the window are out of range";
  }
  for (int64_t token = 0; token < p.tokens; ++token) {
    if (p.positions[token] < 0) continue;
    const int64_t last = p.positions[token] / kPage;
    if (last >= p.table_size) return "token " + std::to_string(token) + " is beyond its table";
    for (int64_t index = 0; index <= last; ++index) {
      if (const int32_t page = p.Table(token)[index]; page < 0 || page >= p.pages) {
        return "the cache has no page " + std::to_string(page);
      }
    }
  }
  return "";
}

void Run(const PagedAttention& p, const Kernels& kernels, int threads) {
  const std::vector<int32_t> order = SharingOrder(p);
  const int64_t width = p.heads * p.head_size;
  int64_t work = 0;
  for (int64_t token = 0; token < p.tokens; ++token) {
    if (p.positions[token] < 0) {
      std::fill_n(p.out + token * width, width, 0.f);
    } else {
      work += 2 * width * (p.positions[token] - p.FirstSeen(token) + kPage);
    }
  }
  threads = ThreadsFor(work, threads);
  if (!p.separate_rows) {
    const std::vector<Readers> writers = Tasks(p, order, p.tokens);
    RunOnTeam(threads, writers.size(),
              [&](int64_t task, float*) { kernels.store(p, writers[task]); });
  }
  // Tokens that share pages are parted only to give every thread some tasks.
  const int64_t each = CeilDiv(order.size(), CeilDiv(threads > 1 ? 2 * threads : 1, p.kv_heads));
  const std::vector<Readers> tasks = Tasks(p, order, std::min(kRowsInATask / p.group(), each));
  RunOnTeam(threads, tasks.size(),
            [&](int64_t task, float* scratch) { kernels.attend(p, tasks[task], scratch); });
}

}  // namespace maxtext::decode
