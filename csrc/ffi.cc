// The XLA custom calls. They check every buffer before the driver sees it.
//
// An empty mask or residual means none. The attribute "layout" is (groups, outer, channels, inner).
#include "xla/ffi/api/ffi.h"

#include <new>
#include <optional>

#include "driver.h"
#include "threads.h"

namespace ffi = xla::ffi;

namespace jaxbn {
namespace {

using In = ffi::AnyBuffer;
using Out = ffi::Result<ffi::AnyBuffer>;

std::optional<Type> TypeOf(ffi::DataType type) {
  if (type == ffi::F32) return Type::kF32;
  if (type == ffi::F64) return Type::kF64;
  if (type == ffi::BF16) return Type::kBF16;
  if (type == ffi::F16) return Type::kF16;
  return std::nullopt;
}

// What every handler is told beside its buffers.
struct Attributes {
  ffi::Span<const int64_t> layout;
  std::string_view activation;
  double parameter;
  bool batch_stats;
};

// Fills in a Call from buffers, and remembers what is wrong with them.
class Builder {
 public:
  Builder(Op op, const Attributes& given, const In& x, const In& mask, ffi::DataType y_type)
      : x_type_(x.element_type()),
        y_type_(y_type),
        vector_type_(x_type_ == ffi::F64 ? ffi::F64 : ffi::F32) {
    bool sized = given.layout.size() == 4;
    for (int64_t extent : given.layout) {
      sized &= extent > 0 && !__builtin_mul_overflow(size_, extent, &size_);
    }
    const int activation = FindActivation(given.activation);
    if (!sized) fault_ = "layout must be four positive sizes";
    if (activation < 0) fault_ = "unknown activation";
    if (!TypeOf(x_type_) || (y_type != x_type_ && y_type != vector_type_)) {
      fault_ = "unsupported element types";
    }
    if (fault_) return;
    const auto& layout = given.layout;
    call = {op,        *TypeOf(x_type_), *TypeOf(y_type), layout[0],       layout[1],
            layout[2], layout[3],        activation,      given.parameter, given.batch_stats};
    call.x = LikeX(x);
    if (mask.element_count() > 0) {
      call.mask = static_cast<const uint8_t*>(Data(mask, ffi::PRED, size_ / call.channels));
    }
  }

  void* LikeX(const In& buffer) { return Data(buffer, x_type_, size_); }
  void* LikeY(const In& buffer) { return Data(buffer, y_type_, size_); }
  void* PerChannel(const In& buffer) {
    return Data(buffer, vector_type_, call.groups * call.channels);
  }

  void Coefficients(const In& shift, const In& remainder, const In& inv_std, const In& scale,
                    const In& bias) {
    call.vectors[kShift] = PerChannel(shift);
    call.vectors[kRemainder] = PerChannel(remainder);
    call.vectors[kInvStd] = PerChannel(inv_std);
    call.vectors[kScale] = PerChannel(scale);
    call.vectors[kBias] = PerChannel(bias);
  }

  ffi::Error Run(ffi::ThreadPool& pool, std::initializer_list<void*> results) {
    if (fault_) return ffi::Error::InvalidArgument(std::string("jaxbn: ") + fault_);
    std::copy(results.begin(), results.end(), call.results);
    try {
      Execute(call, [&](int64_t count, const auto& work) { ParallelFor(pool, count, work); });
    } catch (const std::bad_alloc&) {
      return ffi::Error(ffi::ErrorCode::kResourceExhausted, "jaxbn: out of memory");
    }
    return ffi::Error::Success();
  }

  Call call{};

 private:
  void* Data(const In& buffer, ffi::DataType type, int64_t count) {
    if (!fault_ && (buffer.element_type() != type || buffer.element_count() != size_t(count))) {
      fault_ = "a buffer's size or element type does not match the layout";
    }
    return buffer.untyped_data();
  }

  const ffi::DataType x_type_, y_type_, vector_type_;
  int64_t size_ = 1;
  const char* fault_ = nullptr;
};

ffi::Error Moments(ffi::ThreadPool pool, Attributes given, In x, In mask, Out shift, Out remainder,
                   Out var) {
  Builder b(Op::kMoments, given, x, mask, x.element_type());
  return b.Run(pool, {b.PerChannel(*shift), b.PerChannel(*remainder), b.PerChannel(*var)});
}

ffi::Error Normalize(ffi::ThreadPool pool, Attributes given, In x, In mask, In shift, In remainder,
                     In inv_std, In scale, In bias, In residual, Out y) {
  Builder b(Op::kNormalize, given, x, mask, y->element_type());
  b.Coefficients(shift, remainder, inv_std, scale, bias);
  if (residual.element_count() > 0) b.call.residual = b.LikeY(residual);
  return b.Run(pool, {b.LikeY(*y)});
}

ffi::Error GradientSums(ffi::ThreadPool pool, Attributes given, In x, In mask, In shift,
                        In remainder, In inv_std, In scale, In bias, In dy, Out total, Out weighted,
                        Out kept) {
  Builder b(Op::kGradientSums, given, x, mask, dy.element_type());
  b.Coefficients(shift, remainder, inv_std, scale, bias);
  b.call.dy = b.LikeY(dy);
  return b.Run(pool, {b.PerChannel(*total), b.PerChannel(*weighted), b.PerChannel(*kept)});
}

ffi::Error InputGradient(ffi::ThreadPool pool, Attributes given, In x, In mask, In shift,
                         In remainder, In inv_std, In scale, In bias, In dy, In constant, In slope,
                         Out dx) {
  Builder b(Op::kInputGradient, given, x, mask, dy.element_type());
  b.Coefficients(shift, remainder, inv_std, scale, bias);
  b.call.dy = b.LikeY(dy);
  b.call.vectors[kConstant] = b.PerChannel(constant);
  b.call.vectors[kSlope] = b.PerChannel(slope);
  return b.Run(pool, {b.LikeX(*dx)});
}

}  // namespace
}  // namespace jaxbn

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxbn::Attributes,
                                      ffi::StructMember<ffi::Span<const int64_t>>("layout"),
                                      ffi::StructMember<std::string_view>("activation"),
                                      ffi::StructMember<double>("parameter"),
                                      ffi::StructMember<bool>("batch_stats"));

namespace jaxbn {
namespace {

// Binds each buffer in a handler's signature as an operand or a result.
template <class First, class... Rest, class Binding>
auto WithBuffers(Binding&& binding) {
  const auto with_first = [&] {
    if constexpr (std::is_same_v<First, In>) {
      return std::move(binding).template Arg<In>();
    } else {
      return std::move(binding).template Ret<In>();
    }
  };
  if constexpr (sizeof...(Rest) == 0) {
    return with_first();
  } else {
    return WithBuffers<Rest...>(with_first());
  }
}

template <class... Buffers>
auto BindingOf(ffi::Error (*)(ffi::ThreadPool, Attributes, Buffers...)) {
  return WithBuffers<Buffers...>(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Attrs<Attributes>());
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxbn_moments, Moments, BindingOf(Moments));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxbn_normalize, Normalize, BindingOf(Normalize));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxbn_gradient_sums, GradientSums, BindingOf(GradientSums));
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxbn_input_gradient, InputGradient, BindingOf(InputGradient));

extern "C" bool jaxbn_select_instruction_set(const char* name) {
  return SelectInstructionSet(name);
}
extern "C" void jaxbn_set_cache_bytes(int64_t first, int64_t last) { SetCacheBytes(first, last); }
extern "C" const char* jaxbn_instruction_set() { return SelectedInstructionSet(); }

#pragma GCC visibility pop

}  // namespace jaxbn
