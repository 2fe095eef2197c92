#include "kernels/cpu/delta.h"

#include <mutex>

#include "kernels/cpu/team.h"

namespace maxtext::delta {
namespace {

constexpr int kChannelsOfTask = 512;

std::vector<Entry> EntriesOf(const int32_t* parents, Span tokens) {
  std::vector<Entry> entries;
  int64_t entry_of[kTile];
  for (int i = 0; i < tokens.count; ++i) {
    const int64_t parent = parents[tokens.first + i];
    entry_of[i] = parent < tokens.first ? parent : entry_of[parent - tokens.first];
    if (entry_of[i] < 0) continue;
    if (i == 0 || entry_of[i] != entry_of[i - 1]) entries.push_back({entry_of[i], i, 0});
    ++entries.back().count;
  }
  return entries;
}

Route RouteOf(const int32_t* parents, int64_t length) {
  Route route;
  const int64_t count = CeilDiv(length, kTile);
  std::vector<int64_t> last_use(count);
  for (int64_t chunk = 0; chunk < count; ++chunk) {
    const Span tokens = TileSpan(chunk, length);
    route.chunks.push_back({tokens, EntriesOf(parents, tokens), 0});
    last_use[chunk] = chunk;
    for (const Entry& entry : route.chunks.back().entries) last_use[entry.token / kTile] = chunk;
  }
  std::vector<int> free;
  std::vector<std::vector<int>> free_after(count);
  for (int64_t chunk = 0; chunk < count; ++chunk) {
    if (free.empty()) free.push_back(route.slots++);
    route.chunks[chunk].slot = free.back();
    free_after[last_use[chunk]].push_back(free.back());
    free.pop_back();
    free.insert(free.end(), free_after[chunk].begin(), free_after[chunk].end());
  }
  return route;
}

// A workspace grows with the row, so a pass lends them to its tasks, and no thread keeps one.
class Workspaces {
 public:
  struct alignas(64) Tile {
    float data[kTileSize];
  };
  using Workspace = std::unique_ptr<Tile[]>;

  explicit Workspaces(int64_t floats) : tiles_(CeilDiv(floats, kTileSize)) {}

  Workspace Borrow() {
    const std::lock_guard<std::mutex> lock(mutex_);
    if (idle_.empty()) return Workspace(new Tile[tiles_]);
    Workspace workspace = std::move(idle_.back());
    idle_.pop_back();
    return workspace;
  }

  void Return(Workspace workspace) {
    const std::lock_guard<std::mutex> lock(mutex_);
    idle_.push_back(std::move(workspace));
  }

 private:
  const int64_t tiles_;
  std::mutex mutex_;
  std::vector<Workspace> idle_;
};

}  // namespace

bool AreParents(const int32_t* parents, int64_t rows, int64_t length) {
  for (int64_t i = 0; i < rows * length; ++i) {
    if (parents[i] < -1 || parents[i] >= i % length) return false;
  }
  return true;
}

std::shared_ptr<Pass> Plan(const Rule& p, const Kernels& kernels) {
  std::vector<Route> routes;
  int64_t size = 0;
  for (int64_t row = 0; row < p.rows; ++row) {
    routes.push_back(RouteOf(p.parents + row * p.length, p.length));
    size = std::max(size, WorkspaceSize(p, routes.back()));
  }
  const auto workspaces = std::make_shared<Workspaces>(size);
  auto run = [=, routes = std::move(routes)](int64_t task, float*) {
    const int64_t row = task / p.key_heads;
    Workspaces::Workspace workspace = workspaces->Borrow();
    kernels.rule(p, routes[row], row, task % p.key_heads, workspace[0].data);
    workspaces->Return(std::move(workspace));
  };
  return std::make_shared<Pass>(p.rows * p.key_heads, std::move(run));
}

std::shared_ptr<Pass> Plan(const Convolution& p, const Kernels& kernels) {
  const int64_t bands = CeilDiv(p.channels, kChannelsOfTask);
  return std::make_shared<Pass>(p.rows * bands, [=](int64_t task, float*) {
    kernels.convolve(p, task / bands, TileSpan(task % bands, p.channels, kChannelsOfTask));
  });
}

void Run(const Advance& p, const Kernels& kernels, int threads) {
  std::vector<Span> runs;
  for (int64_t token = 0; token < p.count; ++token) {
    if (p.rows[token] < 0) {
      std::fill_n(p.outputs + token * p.heads * p.value_size, p.heads * p.value_size, 0.f);
      continue;
    }
    if (token == 0 || p.rows[token] != p.rows[token - 1]) runs.push_back({token, 0});
    ++runs.back().count;
  }
  RunOnTeam(threads, runs.size() * p.heads, [&](int64_t task, float*) {
    kernels.advance(p, runs[task % runs.size()], task / runs.size());
  });
}

}  // namespace maxtext::delta
