#include "kernels/cpu/team.h"

#include <sched.h>

#include <chrono>
#include <condition_variable>
#include <fstream>
#include <mutex>

namespace maxtext {
namespace {

// Long enough to bridge what XLA does between two calls of a step.
constexpr std::chrono::microseconds kSpin{200};

// Waits a little. Every so often it offers the core to other threads.
void Relax(int spins) {
  if (spins % 64 == 0) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

class Job {
 public:
  Job(int threads, int64_t tasks, const Pass::Run& run) : threads_(threads), run_(run) {
    for (int i = 0; i < threads; ++i) {
      shares_[i].next.store(CeilDiv(i * tasks, threads), std::memory_order_relaxed);
      shares_[i].end = CeilDiv((i + 1) * tasks, threads);
    }
  }

  // Does this thread's share, and then what is left of the others'.
  void Work(int thread) {
    // A pass gives its thread scratch memory, and flushes denormals.
    Pass(1, [this, thread](int64_t, float* scratch) {
      for (int i = 0; i < threads_; ++i) {
        Share& share = shares_[(thread + i) % threads_];
        for (int64_t task; share.next < share.end && (task = share.next++) < share.end;) {
          run_(task, scratch);
        }
      }
    }).Work();
  }

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };
  const int threads_;
  const Pass::Run& run_;
  Share shares_[kMaxTeam];
};

// A thread that is offered jobs. An offer that it has not taken can be withdrawn.
class alignas(64) Worker {
 public:
  explicit Worker(int number) {
    std::thread([this, number] {
      for (;;) {
        AwaitOffer();
        if (State offered = kOffered; !state_.compare_exchange_strong(offered, kWorking)) continue;
        job_->Work(number);
        state_ = kIdle;
      }
    }).detach();
  }

  void Offer(Job& job) {
    job_ = &job;
    state_ = kOffered;
    if (!is_asleep_.exchange(false)) return;
    const std::lock_guard lock(mutex_);
    wake_.notify_one();
  }

  // Returns once the worker can no longer touch the job.
  void Withdraw() {
    if (State offered = kOffered; state_.compare_exchange_strong(offered, kIdle)) return;
    for (int spins = 1; state_ != kIdle; ++spins) Relax(spins);
  }

 private:
  enum State { kIdle, kOffered, kWorking };

  void AwaitOffer() {
    using Clock = std::chrono::steady_clock;
    auto deadline = Clock::now() + kSpin;
    for (int spins = 1; state_ != kOffered; ++spins) {
      Relax(spins);
      if (spins % 64 || Clock::now() < deadline) continue;
      std::unique_lock lock(mutex_);
      is_asleep_ = true;
      wake_.wait(lock, [this] { return !is_asleep_ || state_ == kOffered; });
      is_asleep_ = false;
      deadline = Clock::now() + kSpin;  // Even if the offer is gone, as another will follow.
    }
  }

  std::atomic<State> state_{kIdle};
  Job* job_ = nullptr;
  std::atomic<bool> is_asleep_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

int CountUsableCores() {
  int64_t cores = std::thread::hardware_concurrency();
#ifdef __linux__
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    cores = CPU_COUNT(&allowed);
  }
  // Spinning threads would use up a quota. Without one, the file says "max".
  if (int64_t quota, period; std::ifstream("/sys/fs/cgroup/cpu.max") >> quota >> period) {
    cores = std::min(cores, CeilDiv(quota, period));
  }
#endif
  return std::max<int64_t>(cores, 1);
}

}  // namespace

int UsableCores() {
  static const int cores = CountUsableCores();
  return cores;
}

void RunOnTeam(int threads, int64_t tasks, const Pass::Run& run) {
  static std::atomic<bool> is_taken{false};
  static Worker* workers[kMaxTeam];  // Made when first needed, and kept until the process ends.
  threads = std::min<int64_t>({threads, tasks, kMaxTeam});
  if (threads <= 1 || is_taken.exchange(true)) return Job(1, tasks, run).Work(0);
  Job job(threads, tasks, run);
  for (int i = 1; i < threads; ++i) {
    if (!workers[i]) workers[i] = new Worker(i);
    workers[i]->Offer(job);
  }
  job.Work(0);
  for (int i = 1; i < threads; ++i) workers[i]->Withdraw();
  is_taken = false;
}

}  // namespace maxtext
