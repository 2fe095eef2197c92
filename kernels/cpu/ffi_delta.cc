// The custom calls of the gated delta rule. They take the arrays in the order of delta_problem.h.
// A call that is given the gradient of the result is the backward pass.
#include "kernels/cpu/delta.h"
#include "kernels/cpu/ffi.h"

namespace maxtext {
namespace {

constexpr char kMisfit[] = "delta net: an array has the wrong shape or dtype";

template <class Problem>
ffi::Future StartIfFit(ffi::ThreadPool pool, std::string_view instruction_set, const Arrays& arrays,
                       const Problem& p) {
  const Kernels* kernels = FindKernels(instruction_set);
  if (!kernels) return Refuse("delta net: this CPU cannot run " + std::string(instruction_set));
  if (!arrays.were_as_expected()) return Refuse(kMisfit);
  if (!delta::AreParents(p.parents, p.rows, p.length)) {
    return Refuse("delta net: a parent must be an earlier token, or -1");
  }
  return Start(pool, delta::Plan(p, kernels->delta));
}

// Whether queries or keys, and values, of these shapes have key heads that divide the value heads.
bool AreHeads(const Shape& keys, const Shape& values, size_t rank) {
  if (keys.size() != rank || values.size() != rank) return false;
  const int64_t key_heads = keys[rank - 2], heads = values[rank - 2];
  return key_heads && heads && keys.back() && values.back() && heads % key_heads == 0;
}

template <class T, class Problem>
delta::Tokens<T> NextTokens(Arrays& arrays, const Problem& p, int64_t count) {
  const auto next = [&](int64_t width) { return arrays.Next<T>(ffi::F32, count * width); };
  return {next(p.key_heads * p.key_size), next(p.key_heads * p.key_size),
          next(p.heads * p.value_size), next(p.heads), next(p.heads)};
}

ffi::Future Rule(ffi::ThreadPool pool, std::string_view instruction_set,
                 ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  Arrays arrays(arguments, results);
  const Shape keys = arrays.ShapeAt(2), values = arrays.ShapeAt(3);
  if (!AreHeads(keys, values, 4)) return Refuse(kMisfit);
  delta::Rule p{
      keys[0], keys[1], keys[2], values[2], static_cast<int>(keys[3]), static_cast<int>(values[3]),
      nullptr, {}};
  p.parents = arrays.Next<int32_t>(ffi::S32, p.rows * p.length);
  p.tokens = NextTokens<const float>(arrays, p, p.rows * p.length);
  float* const outputs = arrays.Next<float>(ffi::F32, p.rows * p.length * p.heads * p.value_size);
  if (results.size() == 1) {
    p.outputs = outputs;
  } else {
    p.d_outputs = outputs;
    p.gradients = NextTokens<float>(arrays, p, p.rows * p.length);
  }
  return StartIfFit(pool, instruction_set, arrays, p);
}

ffi::Future Convolve(ffi::ThreadPool pool, std::string_view instruction_set,
                     ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  Arrays arrays(arguments, results);
  const Shape x = arrays.ShapeAt(1), filters = arrays.ShapeAt(2);
  if (x.size() != 3 || filters.size() != 2) return Refuse(kMisfit);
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

// It takes the layer, the rows, the positions, the tokens and the pool, [layers, rows, H, Dk, Dv].
// It returns the outputs and the pool, which must be the same buffer.
ffi::Error Advance(ffi::ThreadPool pool, std::string_view instruction_set,
                   ffi::RemainingArgs arguments, ffi::RemainingRets results) {
  const Kernels* kernels = FindKernels(instruction_set);
  Arrays arrays(arguments, results);
  const Shape keys = arrays.ShapeAt(4), values = arrays.ShapeAt(5), states = arrays.ShapeAt(8);
  if (!kernels || !AreHeads(keys, values, 3) || states.size() != 5) {
    return ffi::Error::InvalidArgument(kMisfit);
  }
  delta::Advance p{keys[0], keys[1], values[1], static_cast<int>(keys[2]),
                   static_cast<int>(values[2])};
  const int64_t layers = states[0], rows = states[1];
  const int64_t of_layer = rows * p.heads * p.key_size * p.value_size;
  const int32_t* const layer = arrays.Next<int32_t>(ffi::S32, 1);
  p.rows = arrays.Next<int32_t>(ffi::S32, p.count);
  p.positions = arrays.Next<int32_t>(ffi::S32, p.count);
  p.tokens = NextTokens<const float>(arrays, p, p.count);
  const float* const given = arrays.Next<float>(ffi::F32, layers * of_layer);
  p.outputs = arrays.Next<float>(ffi::F32, p.count * p.heads * p.value_size);
  p.states = arrays.Next<float>(ffi::F32, layers * of_layer);
  if (!arrays.were_as_expected() || given != p.states) return ffi::Error::InvalidArgument(kMisfit);
  const auto is_outside = [&](int32_t row) { return row >= rows; };
  if (*layer < 0 || *layer >= layers || std::any_of(p.rows, p.rows + p.count, is_outside)) {
    return ffi::Error::InvalidArgument("delta net: a layer or a row is not in the cache");
  }
  p.states += *layer * of_layer;
  delta::Run(p, kernels->delta, TeamSize(pool));
  return ffi::Error::Success();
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
XLA_FFI_DEFINE_HANDLER(kAdvance, Advance, Binding());

}  // namespace

Handlers DeltaHandlers() {
  return {{"delta_rule", kRule}, {"convolve", kConvolve}, {"delta_advance", kAdvance}};
}

}  // namespace maxtext
