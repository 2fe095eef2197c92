// What the XLA custom calls share. Each ffi_*.cc checks its calls' arguments and starts a pass.
#ifndef KERNELS_CPU_FFI_H_
#define KERNELS_CPU_FFI_H_

#include <algorithm>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/cpu/handlers.h"
#include "kernels/cpu/pass.h"
#include "kernels/cpu/team.h"
#include "xla/ffi/api/ffi.h"

namespace maxtext {

namespace ffi = xla::ffi;
using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<Buffer>;
using Shape = std::vector<int64_t>;

inline Shape ShapeOf(Buffer buffer) {
  return Shape(buffer.dimensions().begin(), buffer.dimensions().end());
}

inline bool IsFloat(ffi::DataType type) { return type == ffi::F32 || type == ffi::BF16; }
inline Dtype ToDtype(ffi::DataType type) {
  return type == ffi::F32 ? Dtype::kFloat32 : Dtype::kBfloat16;
}
inline int Threads(const ffi::ThreadPool& pool) { return std::max<int>(1, pool.num_threads()); }
inline int TeamSize(const ffi::ThreadPool& pool) { return std::min(Threads(pool), UsableCores()); }

// Hands out a call's arguments and then its results, and notes if one is not as expected.
class Arrays {
 public:
  Arrays(ffi::RemainingArgs arguments, ffi::RemainingRets results) {
    for (size_t i = 0; i < arguments.size(); ++i) all_.push_back(*arguments.get<Buffer>(i));
    for (size_t i = 0; i < results.size(); ++i) all_.push_back(**results.get<Buffer>(i));
  }

  const std::vector<Buffer>& all() const { return all_; }
  Shape ShapeAt(size_t index) const { return index < all_.size() ? ShapeOf(all_[index]) : Shape{}; }
  bool were_as_expected() const { return fit_ && next_ == all_.size(); }

  template <class T = void>
  T* Next(ffi::DataType type, int64_t count) {
    fit_ = fit_ && next_ < all_.size() && all_[next_].element_type() == type &&
           static_cast<int64_t>(all_[next_].element_count()) == count;
    return fit_ ? static_cast<T*>(all_[next_++].untyped_data()) : nullptr;
  }

 private:
  std::vector<Buffer> all_;
  size_t next_ = 0;
  bool fit_ = true;
};

inline ffi::Future Refuse(const std::string& error) {
  ffi::Promise promise;
  ffi::Future future(promise);
  promise.SetError(ffi::Error::InvalidArgument(error));
  return future;
}

// Returns without waiting for the other threads: blocking one of the pool's could starve it.
inline ffi::Future Start(ffi::ThreadPool pool, std::shared_ptr<Pass> pass) {
  const int workers = std::clamp<int64_t>(pass->tasks(), 1, Threads(pool));
  ffi::CountDownPromise done(workers);
  ffi::Future future(done);
  auto work = [pass, done]() mutable {
    pass->Work();
    done.CountDown();
  };
  for (int i = 1; i < workers; ++i) pool.Schedule(decltype(work)(work));
  work();
  return future;
}

}  // namespace maxtext

#endif  // KERNELS_CPU_FFI_H_
