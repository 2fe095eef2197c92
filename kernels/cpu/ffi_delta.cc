// The custom calls of the gated delta rule. They take the arrays in the order of delta_problem.h.
// A call that is given the gradient of the result is the backward pass.
#include "kernels/cpu/delta.h"
#include "kernels/cpu/ffi.h"

namespace maxtext {
namespace {

template <class Problem>
ffi::Future StartIfFit(ffi::ThreadPool pool, std::string_view instruction_set, const Arrays& arrays,
                       const Problem& p) {
  const Kernels* kernels = FindKernels(instruction_set);
  if (!kernels) return Refuse("delta net: this CPU cannot run " + std::string(instruction_set));
  if (!arrays.were_as_expected()) return Refuse("delta net: an array has the wrong shape or dtype");
  if (!delta::AreParents(p.parents, p.rows, p.length)) {
    return Refuse("delta net: a parent must be an earlier token, or -1");
  }
  return Start(pool, delta::Plan(p, kernels->delta));
}

template <class T>
delta::Tokens<T> NextTokens(Arrays& arrays, const delta::Rule& p) {
  const auto next = [&](int64_t width) {
    return arrays.Next<T>(ffi::F32, p.rows * p.length * width);
  };
  return {next(p.key_heads * p.key_size), next(p.key_heads * p.key_size),
          next(p.heads * p.value_size), next(p.heads), next(p.heads)};
}

ffi::Future Rule(ffi::ThreadPool pool, std::string_view instruction_set,
                 ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  Arrays arrays(arguments, results);
  const Shape keys = arrays.ShapeAt(2), values = arrays.ShapeAt(3);
  if (keys.size() != 4 || values.size() != 4 || keys[2] * keys[3] * values[2] * values[3] == 0 ||
      values[2] % keys[2]) {
    return Refuse("delta net: it needs key heads that divide the value heads");
  }
  delta::Rule p{
      keys[0], keys[1], keys[2], values[2], static_cast<int>(keys[3]), static_cast<int>(values[3]),
      nullptr, {}};
  p.parents = arrays.Next<int32_t>(ffi::S32, p.rows * p.length);
  p.tokens = NextTokens<const float>(arrays, p);
  float* const outputs = arrays.Next<float>(ffi::F32, p.rows * p.length * p.heads * p.value_size);
  if (results.size() == 1) {
    p.outputs = outputs;
  } else {
    p.d_outputs = outputs;
    p.gradients = NextTokens<float>(arrays, p);
  }
  return StartIfFit(pool, instruction_set, arrays, p);
}

ffi::Future Convolve(ffi::ThreadPool pool, std::string_view instruction_set,
                     ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  Arrays arrays(arguments, results);
  const Shape x = arrays.ShapeAt(1), filters = arrays.ShapeAt(2);
  if (x.size() != 3 || filters.size() != 2) return Refuse("delta net: it convolves rows of tokens");
  const int64_t tokens = x[0] * x[1], channels = x[2], taps = filters[0];
  const auto next = [&](int64_t lines) { return arrays.Next<float>(ffi::F32, lines * channels); };
  delta::Convolution p{
      x[0], x[1], channels, taps, arrays.Next<int32_t>(ffi::S32, tokens), next(tokens), next(taps)};
  if (results.size() == 1) {
    p.y = next(tokens);
  } else {
    p.d_y = next(tokens);
    p.d_x = next(tokens);
    p.d_filters = next(p.rows * taps);
  }
  return StartIfFit(pool, instruction_set, arrays, p);
}

auto Binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .Attr<std::string_view>("instruction_set")
      .RemainingArgs()
      .RemainingRets();
}

XLA_FFI_DEFINE_HANDLER(kRule, Rule, Binding());
XLA_FFI_DEFINE_HANDLER(kConvolve, Convolve, Binding());

}  // namespace

Handlers DeltaHandlers() { return {{"delta_rule", kRule}, {"convolve", kConvolve}}; }

}  // namespace maxtext
