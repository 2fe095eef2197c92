// The custom calls of decoding. maxtext_kernels/cpu_decode.py describes their arguments.
#include <optional>

#include "kernels/cpu/decode.h"
#include "kernels/cpu/ffi.h"
#include "kernels/cpu/matmul.h"

namespace maxtext {
namespace {

using decode::Layout;
using decode::Storage;
using Floats2 = ffi::BufferR2<ffi::F32>;
using Floats3 = ffi::BufferR3<ffi::F32>;
using Index = ffi::BufferR0<ffi::S32>;

ffi::Error Invalid(const std::string& error) { return ffi::Error::InvalidArgument(error); }

std::optional<Storage> StorageOf(Buffer buffer) {
  if (buffer.element_type() == ffi::F32) return Storage::kFloat32;
  if (buffer.element_type() == ffi::BF16) return Storage::kBfloat16;
  if (buffer.element_type() == ffi::S8) return Storage::kInt8;
  return std::nullopt;
}

// Fills in where one layer's weights lie in a stack. Returns whether the stack fits the product.
bool Locate(Buffer stack, int64_t layer, decode::Product& p) {
  const auto shape = stack.dimensions();
  if (shape.size() < 2) return false;
  const int64_t layers = shape[p.layout == Layout::kKernel];
  const int64_t columns =
      p.layout == Layout::kPanels ? CeilDiv(p.n, decode::kPanel) * decode::kPanel : p.n;
  if (layer < 0 || layer >= layers || p.k < 1) return false;
  if (static_cast<int64_t>(stack.element_count()) != layers * p.k * columns) return false;
  int64_t offset = layer * p.k * columns;
  if (p.layout == Layout::kKernel) {
    if (shape[0] < 1 || p.k % shape[0]) return false;
    const int64_t inner = p.k / shape[0];  // The inputs whose axes come after that of the layers.
    offset = layer * inner * p.n;
    p.run = inner > 1 ? inner : p.k;
    p.run_stride = layers * inner * p.n;
    p.row_stride = inner > 1 ? p.n : layers * p.n;
  }
  p.w = (const char*)stack.untyped_data() + offset * decode::BytesOf(p.storage);
  return true;
}

ffi::Error Multiply(ffi::ThreadPool pool, ffi::Span<const int32_t> layouts,
                    std::string_view instruction_set, Floats2 x, Index layer,
                    ffi::RemainingArgs stacks, ffi::RemainingRets results) {
  const Kernels* kernels = FindKernels(instruction_set);
  if (!kernels) return Invalid("products: this CPU cannot run " + std::string(instruction_set));
  if (stacks.size() != layouts.size() || results.size() != layouts.size()) {
    return Invalid("products: each matrix needs a layout and a result");
  }
  std::vector<decode::Product> products(layouts.size());
  for (size_t i = 0; i < products.size(); ++i) {
    const Buffer stack = *stacks.get<Buffer>(i);
    auto y = results.get<Floats2>(i);
    const std::optional<Storage> storage = StorageOf(stack);
    if (!storage) return Invalid("products: weights must be float32, bfloat16 or int8");
    if (!y.has_value() || (*y)->dimensions()[0] != x.dimensions()[0] || layouts[i] < 0 ||
        layouts[i] > static_cast<int>(Layout::kPanels)) {
      return Invalid("products: a result or a layout is wrong");
    }
    decode::Product& p = products[i];
    p.m = x.dimensions()[0], p.n = (*y)->dimensions()[1], p.k = x.dimensions()[1];
    p.storage = *storage, p.layout = static_cast<Layout>(layouts[i]);
    p.x = x.typed_data(), p.y = (*y)->typed_data();
    if (!Locate(stack, *layer.typed_data(), p)) {
      return Invalid("products: the weights do not have that layer, or that shape");
    }
  }
  decode::Run(products, kernels->decode, TeamSize(pool));
  return ffi::Error::Success();
}

// The stack is [groups, layers, inputs, outputs]. Only the groups that have rows are read.
ffi::Error MultiplyGroups(ffi::ThreadPool pool, std::string_view instruction_set, Floats2 x,
                          Buffer stack, Index layer, ffi::BufferR1<ffi::S32> sizes,
                          ffi::Result<Floats2> y) {
  const auto invalid = [](const std::string& why) { return Invalid("grouped products: " + why); };
  const Kernels* kernels = FindKernels(instruction_set);
  const std::optional<Storage> storage = StorageOf(stack);
  if (!kernels) return invalid("this CPU cannot run " + std::string(instruction_set));
  if (!storage) return invalid("weights must be float32, bfloat16 or int8");
  const int64_t rows = x.dimensions()[0], k = x.dimensions()[1], n = y->dimensions()[1];
  const int64_t groups = sizes.element_count(), index = *layer.typed_data();
  const int64_t layers = stack.dimensions().size() == 4 ? stack.dimensions()[1] : 0;
  if (ShapeOf(stack) != Shape{groups, layers, k, n} || y->dimensions()[0] != rows || k < 1 ||
      index < 0 || index >= layers) {
    return invalid("the weights do not have that layer, or that shape");
  }
  if (!GroupsFit(sizes.typed_data(), groups, rows)) return invalid("the groups do not fit x");
  std::vector<decode::Product> products;
  int64_t row = 0;
  for (int64_t group = 0; group < groups; row += sizes.typed_data()[group++]) {
    const int64_t m = sizes.typed_data()[group];
    const int64_t first = (group * layers + index) * k * n * decode::BytesOf(*storage);
    if (m == 0) continue;
    products.push_back({m, n, k, *storage, Layout::kKernel, k, k * n, n, x.typed_data() + row * k,
                        (const char*)stack.untyped_data() + first, y->typed_data() + row * n});
  }
  std::fill(y->typed_data() + row * n, y->typed_data() + rows * n, 0.f);
  decode::Run(products, kernels->decode, TeamSize(pool));
  return ffi::Error::Success();
}

ffi::Error Attend(ffi::ThreadPool pool, float scale, float soft_cap, int64_t window,
                  bool separate_rows, std::string_view instruction_set, Floats3 q, Floats3 k,
                  Floats3 v, Index layer, ffi::BufferR1<ffi::S32> positions,
                  ffi::BufferR2<ffi::S32> tables, Buffer keys, Buffer values,
                  ffi::BufferR1<ffi::F32> sinks, ffi::Result<Floats3> out, Result new_keys,
                  Result new_values) {
  const Kernels* kernels = FindKernels(instruction_set);
  const auto invalid = [](const std::string& error) {
    return Invalid("paged attention: " + error);
  };
  if (!kernels) return invalid("this CPU cannot run " + std::string(instruction_set));
  const Shape pool_shape = ShapeOf(keys);
  if (pool_shape.size() != 5) return invalid("the cache needs five axes");
  const int64_t tokens = q.dimensions()[0], heads = q.dimensions()[1], size = q.dimensions()[2];
  const int64_t layers = pool_shape[0], pages = pool_shape[1], kv_heads = pool_shape[2];
  const bool has_sinks = sinks.element_count() > 0;
  if (pool_shape != Shape{layers, pages, kv_heads, size, decode::kPage} ||
      ShapeOf(values) != Shape{layers, pages, kv_heads, decode::kPage, size} ||
      Shape(k.dimensions().begin(), k.dimensions().end()) != Shape{tokens, kv_heads, size} ||
      !(v.dimensions() == k.dimensions()) || !(out->dimensions() == q.dimensions()) ||
      positions.dimensions()[0] != tokens || tables.dimensions()[0] != tokens ||
      (has_sinks && sinks.dimensions()[0] != heads)) {
    return invalid("the shapes do not match");
  }
  if (!IsFloat(keys.element_type()) || keys.element_type() != values.element_type()) {
    return invalid("the cache must be float32 or bfloat16");
  }
  if (keys.untyped_data() != new_keys->untyped_data() ||
      values.untyped_data() != new_values->untyped_data()) {
    return invalid("the cache must be aliased to the results");
  }
  const int64_t index = *layer.typed_data();
  if (index < 0 || index >= layers) return invalid("the cache has no such layer");
  const int64_t offset = keys.size_bytes() / layers * index;
  const decode::PagedAttention attention{tokens,
                                         heads,
                                         kv_heads,
                                         size,
                                         pages,
                                         tables.dimensions()[1],
                                         window,
                                         scale,
                                         separate_rows,
                                         *StorageOf(keys),
                                         q.typed_data(),
                                         k.typed_data(),
                                         v.typed_data(),
                                         positions.typed_data(),
                                         tables.typed_data(),
                                         (char*)keys.untyped_data() + offset,
                                         (char*)values.untyped_data() + offset,
                                         out->typed_data(),
                                         soft_cap,
                                         has_sinks ? sinks.typed_data() : nullptr};
  if (const std::string error = decode::Check(attention); !error.empty()) return invalid(error);
  decode::Run(attention, kernels->decode, TeamSize(pool));
  return ffi::Error::Success();
}

XLA_FFI_DEFINE_HANDLER(kProducts, Multiply,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Attr<ffi::Span<const int32_t>>("layouts")
                           .Attr<std::string_view>("instruction_set")
                           .Arg<Floats2>()
                           .Arg<Index>()
                           .RemainingArgs()
                           .RemainingRets());

XLA_FFI_DEFINE_HANDLER(kGroupedProducts, MultiplyGroups,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Attr<std::string_view>("instruction_set")
                           .Arg<Floats2>()
                           .Arg<Buffer>()
                           .Arg<Index>()
                           .Arg<ffi::BufferR1<ffi::S32>>()
                           .Ret<Floats2>());

XLA_FFI_DEFINE_HANDLER(kPagedAttention, Attend,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Attr<float>("scale")
                           .Attr<float>("soft_cap")
                           .Attr<int64_t>("window")
                           .Attr<bool>("separate_rows")
                           .Attr<std::string_view>("instruction_set")
                           .Arg<Floats3>()
                           .Arg<Floats3>()
                           .Arg<Floats3>()
                           .Arg<Index>()
                           .Arg<ffi::BufferR1<ffi::S32>>()
                           .Arg<ffi::BufferR2<ffi::S32>>()
                           .Arg<Buffer>()
                           .Arg<Buffer>()
                           .Arg<ffi::BufferR1<ffi::F32>>()
                           .Ret<Floats3>()
                           .Ret<Buffer>()
                           .Ret<Buffer>());

}  // namespace

Handlers DecodeHandlers() {
  return {{"products", kProducts},
          {"grouped_products", kGroupedProducts},
          {"paged_attention", kPagedAttention}};
}

}  // namespace maxtext
