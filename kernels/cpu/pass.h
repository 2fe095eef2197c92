// A queue of tasks that threads share, and the choice of instruction set at run time. Neither
// depends on XLA or Python.
#ifndef KERNELS_CPU_PASS_H_
#define KERNELS_CPU_PASS_H_

#include <atomic>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/cpu/task.h"

namespace maxtext {

// The instruction sets that this machine can run, fastest first.
std::vector<std::string> InstructionSets();

// Null unless `instruction_set` is among InstructionSets().
const Kernels* FindKernels(std::string_view instruction_set);

// Numbered tasks, taken in order by any number of threads. The pass is done once every call of
// Work() has returned. Every kernel gives the same bits for all numbers of threads.
class Pass {
 public:
  using Run = std::function<void(int64_t task, float* scratch)>;
  Pass(int64_t tasks, Run run) : tasks_(tasks), run_(std::move(run)) {}

  int64_t tasks() const { return tasks_; }
  void Work();

 private:
  const int64_t tasks_;
  const Run run_;
  std::atomic<int64_t> next_{0};
};

}  // namespace maxtext

#endif  // KERNELS_CPU_PASS_H_
