// The XLA custom calls. They check every buffer before the driver sees it.
//
//   jaxbn_moments         x, mask                              -> shift, remainder, var
//   jaxbn_normalize       x, mask, 5 vectors                   -> y
//   jaxbn_gradient_sums   x, mask, 5 vectors, dy               -> 3 sums
//   jaxbn_input_gradient  x, mask, 5 vectors, dy, 2 vectors    -> dx
//
// An empty mask means none. The attribute "layout" is (groups, outer, features, inner).
#include "xla/ffi/api/ffi.h"

#include <new>
#include <optional>

#include "driver.h"
#include "threads.h"

namespace ffi = xla::ffi;

namespace jaxbn {
namespace {

constexpr size_t kDyIndex = 7;

std::optional<Type> TypeOf(ffi::DataType type) {
  if (type == ffi::F32) return Type::kF32;
  if (type == ffi::F64) return Type::kF64;
  if (type == ffi::BF16) return Type::kBF16;
  if (type == ffi::F16) return Type::kF16;
  return std::nullopt;
}

ffi::Error Invalid(const std::string& message) {
  return ffi::Error::InvalidArgument("jaxbn: " + message);
}

template <Op kOp>
ffi::Error Handle(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets rets,
                  ffi::Span<const int64_t> layout, bool relu, bool batch_stats) {
  constexpr bool kReduces = kOp == Op::kMoments || kOp == Op::kGradientSums;
  constexpr size_t kArgCounts[] = {2, 7, 8, 10};
  constexpr size_t kArgs = kArgCounts[static_cast<int>(kOp)], kRets = kReduces ? 3 : 1;
  if (args.size() != kArgs || rets.size() != kRets) return Invalid("wrong number of buffers");
  std::optional<ffi::AnyBuffer> in[kArgs], out[kRets];
  for (size_t i = 0; i < kArgs; ++i) {
    auto buffer = args.get<ffi::AnyBuffer>(i);
    if (!buffer.has_value()) return buffer.error();
    in[i] = *buffer;
  }
  for (size_t i = 0; i < kRets; ++i) {
    auto buffer = rets.get<ffi::AnyBuffer>(i);
    if (!buffer.has_value()) return buffer.error();
    out[i] = **buffer;
  }

  int64_t size = 1;
  if (layout.size() != 4) return Invalid("layout must have four sizes");
  for (int64_t extent : layout) {
    if (extent < 1 || __builtin_mul_overflow(size, extent, &size)) return Invalid("bad layout");
  }
  const ffi::DataType x_type = in[0]->element_type();
  const ffi::DataType vector_type = x_type == ffi::F64 ? ffi::F64 : ffi::F32;
  ffi::DataType y_type = x_type;
  if constexpr (kOp == Op::kNormalize) y_type = out[0]->element_type();
  if constexpr (kArgs > kDyIndex) y_type = in[kDyIndex]->element_type();
  if (!TypeOf(x_type) || (y_type != x_type && y_type != vector_type)) {
    return Invalid("unsupported element types");
  }

  bool fits = true;
  const auto data = [&](const ffi::AnyBuffer& buffer, ffi::DataType type, int64_t count) {
    fits &= buffer.element_type() == type && buffer.element_count() == size_t(count);
    return buffer.untyped_data();
  };
  Call call{kOp,  *TypeOf(x_type), *TypeOf(y_type), layout[0], layout[1], layout[2], layout[3],
            relu, batch_stats};
  const int64_t vector_size = call.groups * call.features;
  call.x = data(*in[0], x_type, size);
  if (in[1]->element_count() > 0) {
    call.mask = static_cast<const uint8_t*>(data(*in[1], ffi::PRED, size / call.features));
  }
  for (size_t i = 2, vector = 0; i < kArgs; ++i) {
    if (i == kDyIndex) {
      call.dy = data(*in[i], y_type, size);
    } else {
      call.vectors[vector++] = data(*in[i], vector_type, vector_size);
    }
  }
  for (size_t i = 0; i < kRets; ++i) {
    call.results[i] = kReduces ? data(*out[i], vector_type, vector_size)
                               : data(*out[i], kOp == Op::kNormalize ? y_type : x_type, size);
  }
  if (!fits) return Invalid("a buffer's size or element type does not match the layout");

  try {
    Execute(call, [&](int64_t count, const auto& work) { ParallelFor(pool, count, work); });
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jaxbn: out of memory");
  }
  return ffi::Error::Success();
}

auto Binding() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::ThreadPool>()
      .RemainingArgs()
      .RemainingRets()
      .Attr<ffi::Span<const int64_t>>("layout")
      .Attr<bool>("relu")
      .Attr<bool>("batch_stats");
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxbn_moments, Handle<Op::kMoments>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxbn_normalize, Handle<Op::kNormalize>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxbn_gradient_sums, Handle<Op::kGradientSums>, Binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxbn_input_gradient, Handle<Op::kInputGradient>, Binding());

extern "C" const char* jaxbn_select_instruction_set(const char* name) {
  return SelectInstructionSet(name);
}

#pragma GCC visibility pop

}  // namespace jaxbn
