// A thread pool for decoding, whose jobs take microseconds and come hundreds of times in a row.
//
// Waking a thread of XLA's pool takes as long as such work does. These threads spin for a moment
// after each job, giving way to any other that wants their core, and only then sleep. The caller
// works too, and never waits for a thread that has not begun, so busy cores slow it little.
#ifndef KERNELS_CPU_TEAM_H_
#define KERNELS_CPU_TEAM_H_

#include <cstdint>

#include "kernels/cpu/pass.h"

namespace maxtext {

inline constexpr int kMaxTeam = 64;

// The cores that this process may keep busy, by its affinity and its container's quota.
int UsableCores();

// Runs the tasks on up to so many threads, and returns when all are done. Each thread starts on its
// own run of adjacent tasks. If the team is at another caller's job, this one works alone.
void RunOnTeam(int threads, int64_t tasks, const Pass::Run& run);

}  // namespace maxtext

#endif  // KERNELS_CPU_TEAM_H_
