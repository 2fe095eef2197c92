// The custom calls of attention's two passes.
#include "kernels/cpu/attention.h"
#include "kernels/cpu/ffi.h"

namespace maxtext {
namespace {

// Reads an attention call's arguments, and remembers the first thing that is wrong with them.
class Call {
 public:
  Call(Buffer q, Buffer k, Buffer v, Buffer mask, Buffer offset, Buffer depths, float scale,
       float soft_cap, int32_t window, std::string_view instruction_set)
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
    p.value_size = v.dimensions().size() ? v.dimensions().back() : 0;
    p.dtype = ToDtype(type_);
    p.scale = scale, p.soft_cap = soft_cap, p.window = window;
    p.q = LikeQueries("q", q), p.k = LikeKeys("k", k), p.v = LikeValues("v", v);
    p.mask = static_cast<int32_t*>(Data("mask", mask, ffi::S32, {p.keys}));
    p.offset = static_cast<int32_t*>(Data("offset", offset, ffi::S32, {}));
    if (window) p.depths = static_cast<int32_t*>(Data("depths", depths, ffi::S32, {p.keys}));
  }

  void* LikeQueries(const char* name, Buffer buffer) {
    return Data(name, buffer, type_, {problem_.queries, problem_.heads, problem_.head_size});
  }
  void* LikeKeys(const char* name, Buffer buffer) {
    return Data(name, buffer, type_, {problem_.keys, problem_.kv_heads, problem_.head_size});
  }
  void* LikeOutput(const char* name, Buffer buffer) {
    return Data(name, buffer, type_, {problem_.queries, problem_.heads, problem_.value_size});
  }
  void* LikeValues(const char* name, Buffer buffer) {
    return Data(name, buffer, type_, {problem_.keys, problem_.kv_heads, problem_.value_size});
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

ffi::Future Forward(ffi::ThreadPool pool, float scale, float soft_cap, int32_t window,
                    std::string_view instruction_set, Buffer q, Buffer k, Buffer v, Buffer mask,
                    Buffer offset, Buffer depths, Result out, Result logsumexp) {
  Call call(q, k, v, mask, offset, depths, scale, soft_cap, window, instruction_set);
  return call.Run(pool, ForwardArrays{call.LikeOutput("out", *out),
                                      call.LikeLogsumexp("logsumexp", *logsumexp)});
}

ffi::Future Backward(ffi::ThreadPool pool, float scale, float soft_cap, int32_t window,
                     std::string_view instruction_set, Buffer q, Buffer k, Buffer v, Buffer mask,
                     Buffer offset, Buffer depths, Buffer out, Buffer logsumexp, Buffer d_out,
                     Buffer d_logsumexp, Result d_q, Result d_k, Result d_v, Result scratch) {
  Call call(q, k, v, mask, offset, depths, scale, soft_cap, window, instruction_set);
  return call.Run(
      pool, BackwardArrays{call.LikeOutput("out", out), call.LikeLogsumexp("logsumexp", logsumexp),
                           call.LikeOutput("d_out", d_out),
                           call.LikeLogsumexp("d_logsumexp", d_logsumexp),
                           call.LikeQueries("d_q", *d_q), call.LikeKeys("d_k", *d_k),
                           call.LikeValues("d_v", *d_v), call.QuerySum(*d_q, *scratch)});
}

auto BindProblem() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attr<float>("scale")
      .Attr<float>("soft_cap")
      .Attr<int32_t>("window")
      .Attr<std::string_view>("instruction_set")
      .Arg<Buffer>()   // q
      .Arg<Buffer>()   // k
      .Arg<Buffer>()   // v
      .Arg<Buffer>()   // mask
      .Arg<Buffer>()   // offset
      .Arg<Buffer>();  // depths, which are not read if the window is 0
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

}  // namespace

Handlers AttentionHandlers() { return {{"forward", kForward}, {"backward", kBackward}}; }

}  // namespace maxtext
