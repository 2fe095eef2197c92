// The XLA custom calls, and the Python module that hands them to JAX.
#include <algorithm>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/cpu/attention.h"
#include "kernels/cpu/matmul.h"
#include "pybind11/pybind11.h"
#include "pybind11/stl.h"
#include "xla/ffi/api/ffi.h"

namespace maxtext {
namespace {

namespace ffi = xla::ffi;
using Buffer = ffi::AnyBuffer;
using Result = ffi::Result<Buffer>;
using Shape = std::vector<int64_t>;

Shape ShapeOf(Buffer buffer) {
  return Shape(buffer.dimensions().begin(), buffer.dimensions().end());
}

bool IsFloat(ffi::DataType type) { return type == ffi::F32 || type == ffi::BF16; }
Dtype ToDtype(ffi::DataType type) { return type == ffi::F32 ? Dtype::kFloat32 : Dtype::kBfloat16; }
int Threads(const ffi::ThreadPool& pool) { return std::max<int>(1, pool.num_threads()); }

ffi::Future Refuse(const std::string& error) {
  ffi::Promise promise;
  ffi::Future future(promise);
  promise.SetError(ffi::Error::InvalidArgument(error));
  return future;
}

// Returns without waiting for the other threads: blocking one of the pool's could starve it.
ffi::Future Start(ffi::ThreadPool pool, std::shared_ptr<Pass> pass) {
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

// Reads an attention call's arguments, and remembers the first thing that is wrong with them.
class Call {
 public:
  Call(Buffer q, Buffer k, Buffer v, Buffer mask, Buffer offset, float scale,
       std::string_view instruction_set)
      : kernels_(FindKernels(instruction_set)), type_(q.element_type()) {
    const Shape q_shape = ShapeOf(q), k_shape = ShapeOf(k);
    if (!kernels_) error_ = "this CPU cannot run " + std::string(instruction_set);
    if (!IsFloat(type_)) error_ = "q must be float32 or bfloat16";
    if (q_shape.size() < 4 || q_shape.size() != k_shape.size()) error_ = "q and k need four axes";
    if (!error_.empty()) return;

    // vmap adds leading axes: all are batch.
    const size_t t = q_shape.size() - 3;
    leading_.assign(q_shape.begin(), q_shape.begin() + t);
    Problem& p = problem_;
    p.batch = 1;
    for (int64_t size : leading_) p.batch *= size;
    p.queries = q_shape[t], p.heads = q_shape[t + 1], p.head_size = q_shape[t + 2];
    p.keys = k_shape[t], p.kv_heads = k_shape[t + 1];
    p.dtype = ToDtype(type_);
    p.scale = scale;
    p.q = LikeQueries("q", q), p.k = LikeKeys("k", k), p.v = LikeKeys("v", v);
    p.mask = static_cast<int32_t*>(Data("mask", mask, ffi::S32, {p.keys}));
    p.offset = static_cast<int32_t*>(Data("offset", offset, ffi::S32, {}));
  }

  void* LikeQueries(const char* name, Buffer buffer) {
    return Data(name, buffer, type_, {problem_.queries, problem_.heads, problem_.head_size});
  }
  void* LikeKeys(const char* name, Buffer buffer) {
    return Data(name, buffer, type_, {problem_.keys, problem_.kv_heads, problem_.head_size});
  }
  float* LikeLogsumexp(const char* name, Buffer buffer) {
    return static_cast<float*>(Data(name, buffer, ffi::F32, {problem_.heads, problem_.queries}));
  }
  // A float32 d_q is summed in place, and its scratch may be empty.
  float* QuerySum(Buffer d_q, Buffer scratch) {
    return static_cast<float*>(Data("scratch", type_ == ffi::F32 ? d_q : scratch, ffi::F32,
                                    {problem_.queries, problem_.heads, problem_.head_size}));
  }

  template <class Arrays>
  ffi::Future Run(ffi::ThreadPool pool, const Arrays& arrays) {
    if (error_.empty()) error_ = FindError(problem_);
    if (!error_.empty()) return Refuse("attention: " + error_);
    return Start(pool, Plan(problem_, arrays, *kernels_, Threads(pool)));
  }

 private:
  void* Data(const char* name, Buffer buffer, ffi::DataType type, const Shape& trailing) {
    Shape shape = leading_;
    shape.insert(shape.end(), trailing.begin(), trailing.end());
    if (error_.empty() && (buffer.element_type() != type || ShapeOf(buffer) != shape)) {
      error_ = std::string(name) + " has the wrong shape or dtype";
    }
    return buffer.untyped_data();
  }

  const Kernels* kernels_;
  ffi::DataType type_;
  Shape leading_;
  Problem problem_{};
  std::string error_;
};

ffi::Future Forward(ffi::ThreadPool pool, float scale, std::string_view instruction_set, Buffer q,
                    Buffer k, Buffer v, Buffer mask, Buffer offset, Result out, Result logsumexp) {
  Call call(q, k, v, mask, offset, scale, instruction_set);
  return call.Run(pool, ForwardArrays{call.LikeQueries("out", *out),
                                      call.LikeLogsumexp("logsumexp", *logsumexp)});
}

ffi::Future Backward(ffi::ThreadPool pool, float scale, std::string_view instruction_set, Buffer q,
                     Buffer k, Buffer v, Buffer mask, Buffer offset, Buffer out, Buffer logsumexp,
                     Buffer d_out, Buffer d_logsumexp, Result d_q, Result d_k, Result d_v,
                     Result scratch) {
  Call call(q, k, v, mask, offset, scale, instruction_set);
  return call.Run(
      pool, BackwardArrays{call.LikeQueries("out", out), call.LikeLogsumexp("logsumexp", logsumexp),
                           call.LikeQueries("d_out", d_out),
                           call.LikeLogsumexp("d_logsumexp", d_logsumexp),
                           call.LikeQueries("d_q", *d_q), call.LikeKeys("d_k", *d_k),
                           call.LikeKeys("d_v", *d_v), call.QuerySum(*d_q, *scratch)});
}

// A third operand, if there is one, must be the result's own buffer: the matmul is added to it.
ffi::Future Multiply(ffi::ThreadPool pool, bool transpose_a, bool transpose_b,
                     std::string_view instruction_set, Buffer a, Buffer b, ffi::RemainingArgs rest,
                     Result c) {
  const Kernels* kernels = FindKernels(instruction_set);
  const Shape left = ShapeOf(a), right = ShapeOf(b);
  if (!kernels) return Refuse("matmul: this CPU cannot run " + std::string(instruction_set));
  if (left.size() != 2 || right.size() != 2) return Refuse("matmul: a and b need two axes");
  const int64_t m = left[transpose_a], k = left[!transpose_a], n = right[!transpose_b];
  if (k == 0 || right[transpose_b] != k || ShapeOf(*c) != Shape{m, n}) {
    return Refuse("matmul: the shapes do not match");
  }
  if (!IsFloat(a.element_type()) || !IsFloat(c->element_type()) ||
      a.element_type() != b.element_type()) {
    return Refuse("matmul: a and b must both be float32 or both bfloat16");
  }
  if (!rest.empty() && rest.get<Buffer>(0)->untyped_data() != c->untyped_data()) {
    return Refuse("matmul: the sum must be aliased to the result");
  }
  const Matmul matmul{m,
                      n,
                      k,
                      transpose_a,
                      transpose_b,
                      !rest.empty(),
                      ToDtype(a.element_type()),
                      ToDtype(c->element_type()),
                      a.untyped_data(),
                      b.untyped_data(),
                      c->untyped_data()};
  return Start(pool, Plan(matmul, *kernels, Threads(pool)));
}

auto BindProblem() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attr<float>("scale")
      .Attr<std::string_view>("instruction_set")
      .Arg<Buffer>()   // q
      .Arg<Buffer>()   // k
      .Arg<Buffer>()   // v
      .Arg<Buffer>()   // mask
      .Arg<Buffer>();  // offset
}

XLA_FFI_DEFINE_HANDLER(kForward, Forward, BindProblem().Ret<Buffer>().Ret<Buffer>());
XLA_FFI_DEFINE_HANDLER(kBackward, Backward,
                       BindProblem()
                           .Arg<Buffer>()  // out
                           .Arg<Buffer>()  // logsumexp
                           .Arg<Buffer>()  // d_out
                           .Arg<Buffer>()  // d_logsumexp
                           .Ret<Buffer>()
                           .Ret<Buffer>()
                           .Ret<Buffer>()
                           .Ret<Buffer>());
XLA_FFI_DEFINE_HANDLER(kMatmul, Multiply,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Attr<bool>("transpose_a")
                           .Attr<bool>("transpose_b")
                           .Attr<std::string_view>("instruction_set")
                           .Arg<Buffer>()
                           .Arg<Buffer>()
                           .RemainingArgs()
                           .Ret<Buffer>());

}  // namespace
}  // namespace maxtext

PYBIND11_MODULE(_native, module) {
  module.attr("forward") = pybind11::capsule(reinterpret_cast<void*>(maxtext::kForward));
  module.attr("backward") = pybind11::capsule(reinterpret_cast<void*>(maxtext::kBackward));
  module.attr("matmul") = pybind11::capsule(reinterpret_cast<void*>(maxtext::kMatmul));
  module.attr("MAX_HEAD_SIZE") = maxtext::kMaxHeadSize;
  module.def("instruction_sets", &maxtext::InstructionSets);
}
