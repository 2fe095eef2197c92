// The custom calls of the matmuls.
#include "kernels/cpu/ffi.h"
#include "kernels/cpu/matmul.h"

namespace maxtext {
namespace {

// b is one layer of a stack, [rows, layers, columns]. A further operand, if there is one, must be
// the result's own buffer: the matmul is added to it.
ffi::Future Multiply(ffi::ThreadPool pool, bool transpose_a, bool transpose_b,
                     std::string_view instruction_set, Buffer a, Buffer b,
                     ffi::BufferR0<ffi::S32> layer, ffi::RemainingArgs rest, Result c) {
  const Kernels* kernels = FindKernels(instruction_set);
  const Shape left = ShapeOf(a), stack = ShapeOf(b);
  if (!kernels) return Refuse("matmul: this CPU cannot run " + std::string(instruction_set));
  if (left.size() != 2 || stack.size() != 3) return Refuse("matmul: a needs two axes, and b three");
  const int64_t number = *layer.typed_data();
  if (number < 0 || number >= stack[1]) return Refuse("matmul: b has no such layer");
  const Shape right = {stack[0], stack[2]};
  const int64_t m = left[transpose_a], k = left[!transpose_a], n = right[!transpose_b];
  if (k == 0 || right[transpose_b] != k || ShapeOf(*c) != Shape{m, n}) {
    return Refuse("matmul: the shapes do not match");
  }
  if (!IsFloat(a.element_type()) || !IsFloat(b.element_type()) || !IsFloat(c->element_type())) {
    return Refuse("matmul: the arrays must be float32 or bfloat16");
  }
  if (!rest.empty() && rest.get<Buffer>(0)->untyped_data() != c->untyped_data()) {
    return Refuse("matmul: the sum must be aliased to the result");
  }
  const Dtype b_dtype = ToDtype(b.element_type());
  const char* first = static_cast<char*>(b.untyped_data()) + number * stack[2] * ByteSize(b_dtype);
  const Matmul matmul{m,
                      n,
                      k,
                      transpose_a,
                      transpose_b,
                      !rest.empty(),
                      ToDtype(a.element_type()),
                      ToDtype(c->element_type()),
                      {a.untyped_data(), left[1], ToDtype(a.element_type())},
                      {first, stack[1] * stack[2], b_dtype},
                      c->untyped_data()};
  return Start(pool, Plan(matmul, *kernels, Threads(pool)));
}

Operand OperandOf(Buffer x, int64_t first = 0) {
  const Dtype dtype = ToDtype(x.element_type());
  return {static_cast<char*>(x.untyped_data()) + first * ByteSize(dtype), x.dimensions().back(),
          dtype};
}

// With `transpose_a`, a and b are rows, and c is [groups, a's width, b's width]. Otherwise b is a
// layer of a stack, [groups, layers, rows, columns], and a and c are rows.
ffi::Future MultiplyGroups(ffi::ThreadPool pool, bool transpose_a, bool transpose_b,
                           std::string_view instruction_set, Buffer a, Buffer b,
                           ffi::BufferR0<ffi::S32> layer, ffi::BufferR1<ffi::S32> sizes, Result c) {
  const auto refuse = [](const std::string& error) { return Refuse("grouped matmul: " + error); };
  const Kernels* kernels = FindKernels(instruction_set);
  if (!kernels) return refuse("this CPU cannot run " + std::string(instruction_set));
  if (!IsFloat(a.element_type()) || !IsFloat(b.element_type()) || !IsFloat(c->element_type())) {
    return refuse("the arrays must be float32 or bfloat16");
  }
  const Shape left = ShapeOf(a), right = ShapeOf(b), result = ShapeOf(*c);
  if (left.size() != 2 || result.empty() || right.size() < 2) return refuse("too few axes");
  const int64_t groups = sizes.element_count(), number = *layer.typed_data();
  const int64_t m = left[transpose_a], k = left[!transpose_a], n = result.back();
  const Shape stack{groups, right[1], transpose_b ? n : k, transpose_b ? k : n};
  if (transpose_a ? transpose_b || right != Shape{k, n} || result != Shape{groups, m, n}
                  : right != stack || result != Shape{m, n}) {
    return refuse("the shapes do not match");
  }
  if (number < 0 || number >= (transpose_a ? 1 : right[1])) return refuse("b has no such layer");
  if (!GroupsFit(sizes.typed_data(), groups, left[0])) return refuse("the groups do not fit a");
  const Matmul whole{m,
                     n,
                     k,
                     transpose_a,
                     transpose_b,
                     false,
                     ToDtype(a.element_type()),
                     ToDtype(c->element_type()),
                     OperandOf(a),
                     OperandOf(b, number * k * n),
                     c->untyped_data()};
  const int64_t stride = transpose_a ? m * n : right[1] * k * n;
  const GroupedMatmul grouped{whole, groups, sizes.typed_data(), stride};
  return Start(pool, Plan(grouped, *kernels, Threads(pool)));
}

XLA_FFI_DEFINE_HANDLER(kGroupedMatmul, MultiplyGroups,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Attr<bool>("transpose_a")
                           .Attr<bool>("transpose_b")
                           .Attr<std::string_view>("instruction_set")
                           .Arg<Buffer>()
                           .Arg<Buffer>()
                           .Arg<ffi::BufferR0<ffi::S32>>()
                           .Arg<ffi::BufferR1<ffi::S32>>()
                           .Ret<Buffer>());

XLA_FFI_DEFINE_HANDLER(kMatmul, Multiply,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Attr<bool>("transpose_a")
                           .Attr<bool>("transpose_b")
                           .Attr<std::string_view>("instruction_set")
                           .Arg<Buffer>()
                           .Arg<Buffer>()
                           .Arg<ffi::BufferR0<ffi::S32>>()
                           .RemainingArgs()
                           .Ret<Buffer>());

}  // namespace

Handlers MatmulHandlers() { return {{"matmul", kMatmul}, {"grouped_matmul", kGroupedMatmul}}; }

}  // namespace maxtext
