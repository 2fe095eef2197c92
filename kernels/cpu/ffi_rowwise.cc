// The custom call of the row-wise kernels. It takes the arrays in the order of rowwise_problem.h.
#include "kernels/cpu/ffi.h"
#include "kernels/cpu/rowwise.h"

namespace maxtext {
namespace {

// The first array gives the shape. It also gives the dtype, but for the cross entropy, whose logits
// are always float32.
ffi::Future Call(ffi::ThreadPool pool, std::string_view kernel, float epsilon,
                 std::string_view instruction_set, ffi::RemainingArgs arguments,
                 ffi::RemainingRets results) {
  const std::string name(kernel);
  const Kernels* kernels = FindKernels(instruction_set);
  if (!kernels) return Refuse(name + ": this CPU cannot run " + std::string(instruction_set));
  Arrays arrays(arguments, results);
  const Shape shape = arrays.ShapeAt(0);
  const int64_t width = shape.size() < 2 ? 0 : shape[1] * (shape.size() > 2 ? shape[2] : 1);
  if (width == 0) return Refuse(name + ": it needs rows that are not empty");
  const ffi::DataType type =
      (name == "cross_entropy" ? arrays.all().back() : arrays.all().front()).element_type();
  const int64_t rows = shape[0];
  const auto next = [&] { return arrays.Next(type, rows * width); };
  const auto floats = [&](int64_t count) { return arrays.Next<float>(ffi::F32, count); };

  Rowwise p{rows, width, ToDtype(type), {}};
  if (name == "rms_norm") {
    p.arrays = RmsNorm{epsilon, next(), floats(width), next()};
  } else if (name == "rms_norm_gradient") {
    const int64_t sums = CeilDiv(rows, RowsOfTask(width)) * width;
    p.arrays = RmsNormGradient{epsilon, next(), floats(width), next(), next(), floats(sums)};
  } else if (name == "swiglu") {
    p.arrays = Swiglu{next(), next(), next()};
  } else if (name == "swiglu_gradient") {
    p.arrays = SwigluGradient{next(), next(), next(), next(), next()};
  } else if (name == "weighted_swiglu") {
    p.arrays = WeightedSwiglu{next(), next(), floats(rows), next()};
  } else if (name == "weighted_swiglu_gradient") {
    p.arrays =
        WeightedSwigluGradient{next(), next(), floats(rows), next(), next(), next(), floats(rows)};
  } else if (name == "sum_of_rows" && arrays.all().size() == 3 &&
             ShapeOf(arrays.all()[1]).size() == 2) {
    const Shape indices = ShapeOf(arrays.all()[1]);
    p.rows = indices[0];
    p.arrays =
        SumOfRows{rows, indices[1], next(), arrays.Next<int32_t>(ffi::S32, p.rows * indices[1]),
                  arrays.Next(type, p.rows * width)};
  } else if (name == "sum_of_squares") {
    p.arrays = SumOfSquares{next(), floats(CeilDiv(rows, RowsOfTask(width)))};
  } else if (name == "rotation" && shape.back() % 2 == 0) {
    const int64_t angles = rows * shape.back() / 2;
    p.arrays = Rotation{shape.back(), next(), floats(angles), floats(angles), next()};
  } else if (name == "cross_entropy") {
    p.arrays = CrossEntropy{floats(rows * width),
                            floats(1),
                            arrays.Next<int32_t>(ffi::S32, rows),
                            floats(rows),
                            floats(rows),
                            floats(rows),
                            next()};
  }
  if (!IsFloat(type) || !arrays.were_as_expected()) {
    return Refuse(name + ": an array has the wrong shape or dtype");
  }
  return Start(pool, Plan(p, *kernels));
}

XLA_FFI_DEFINE_HANDLER(kRowwise, Call,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Attr<std::string_view>("kernel")
                           .Attr<float>("epsilon")
                           .Attr<std::string_view>("instruction_set")
                           .RemainingArgs()
                           .RemainingRets());

}  // namespace

Handlers RowwiseHandlers() { return {{"rowwise", kRowwise}}; }

}  // namespace maxtext
