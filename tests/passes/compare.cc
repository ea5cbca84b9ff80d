// Holds every pass to plain loops over doubles. It needs no Python, so an emulator can run it.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "../../csrc/driver.h"

using namespace jaxbn;

namespace {

using Values = std::vector<double>;
using Function = double (*)(double);

constexpr double kLeak = 0.25;

double Sigmoid(double y) { return 1 / (1 + std::exp(-y)); }

const std::map<std::string, Function> kActivations = {
    {"identity", [](double y) { return y; }},
    {"relu", [](double y) { return std::max(y, 0.); }},
    {"relu6", [](double y) { return std::clamp(y, 0., 6.); }},
    {"leaky_relu", [](double y) { return y < 0 ? kLeak * y : y; }},
    {"hard_swish", [](double y) { return y * std::clamp(y / 6 + 0.5, 0., 1.); }},
    {"sigmoid", Sigmoid},
    {"tanh", [](double y) { return std::tanh(y); }},
    {"silu", [](double y) { return y * Sigmoid(y); }},
    {"gelu",
     [](double y) {
       return y * (1 + std::tanh(std::sqrt(2 / M_PI) * (y + 0.044715 * y * y * y))) / 2;
     }},
    {"exact_gelu", [](double y) { return y * std::erfc(-y / std::sqrt(2)) / 2; }},
};

std::mt19937 generator(0);

class Array {
 public:
  Array(Type type, int64_t size, double mean = 0, double deviation = 1)
      : type_(type), storage_(size) {
    std::normal_distribution<double> normal(mean, deviation);
    for (int64_t i = 0; i < size; ++i) {
      const double value = normal(generator);
      if (type == Type::kF64) Put(i, value);
      if (type == Type::kF32) Put(i, float(value));
      if (type == Type::kF16) Put(i, _Float16(value));
      if (type == Type::kBF16) Put(i, uint16_t(Cast<uint32_t>(float(value)) >> 16));
    }
  }

  double operator[](int64_t i) const {
    if (type_ == Type::kF64) return Get<double>(i);
    if (type_ == Type::kF32) return Get<float>(i);
    if (type_ == Type::kF16) return Get<_Float16>(i);
    return Cast<float>(uint32_t(Get<uint16_t>(i)) << 16);
  }

  void* data() { return storage_.data(); }

  // Each value may be off by its own rounding, and by the arithmetic's on the largest one.
  bool Matches(const Values& expected) const {
    const double rounding = type_ == Type::kBF16 ? 0x1p-8 : type_ == Type::kF16 ? 0x1p-11 : 0;
    double largest = 1;
    for (double value : expected) largest = std::max(largest, std::abs(value));
    for (size_t i = 0; i < expected.size(); ++i) {
      const double allowed = rounding * std::abs(expected[i]) + 3e-6 * largest;
      if (!(std::abs((*this)[i] - expected[i]) <= allowed)) return false;
    }
    return true;
  }

 private:
  template <class To, class From>
  static To Cast(From from) {
    return __builtin_bit_cast(To, from);
  }

  template <class T>
  void Put(int64_t i, T value) {
    std::memcpy(static_cast<T*>(data()) + i, &value, sizeof value);
  }

  template <class T>
  T Get(int64_t i) const {
    T value;
    std::memcpy(&value, reinterpret_cast<const T*>(storage_.data()) + i, sizeof value);
    return value;
  }

  Type type_;
  Values storage_;
};

void Run(Call call, Op op, std::initializer_list<Array*> results) {
  call.op = op;
  std::transform(results.begin(), results.end(), call.results, std::mem_fn(&Array::data));
  Execute(call, [](int64_t count, const auto& work) {
    for (int64_t task = 0; task < count; ++task) work(task);
  });
}

// The name of the first result that is wrong, or null.
const char* Fault(Call call, Function activation, bool masked, bool with_residual) {
  const Type wide = call.x_type == Type::kF64 ? Type::kF64 : Type::kF32;
  const int64_t count = call.groups * call.channels, size = count * call.outer * call.inner;
  Array x(call.x_type, size, 3), dy(call.y_type, size), residual(call.y_type, size);
  std::vector<Array> f;
  for (int v = 0; v < kVectorCount; ++v) f.emplace_back(wide, count, v == kShift ? 3 : 1, 0.3);
  std::vector<uint8_t> mask(size / call.channels, 1);
  for (uint8_t& valid : mask) valid = !masked || generator() % 4;
  call.x = x.data();
  call.mask = masked ? mask.data() : nullptr;

  Array shift(wide, count), remainder(wide, count), var(wide, count);
  Run(call, Op::kMoments, {&shift, &remainder, &var});
  for (int v = 0; v < kVectorCount; ++v) call.vectors[v] = f[v].data();
  Array y(call.y_type, size), dx(call.x_type, size);
  Array total(wide, count), weighted(wide, count), kept(wide, count);
  Call forward = call;
  forward.residual = with_residual ? residual.data() : nullptr;
  Run(forward, Op::kNormalize, {&y});
  call.dy = dy.data();
  Run(call, Op::kGradientSums, {&total, &weighted, &kept});
  Run(call, Op::kInputGradient, {&dx});

  Values n(count), means(count), vars(count), totals(count), weighteds(count), ys(size), dxs(size);
  for (int64_t i = 0; i < size; ++i) {
    const int64_t row = i / call.inner / call.channels;
    const int64_t k = row / call.outer * call.channels + i / call.inner % call.channels;
    const bool valid = mask[row * call.inner + i % call.inner];
    const double standard = (x[i] - f[kShift][k] - f[kRemainder][k]) * f[kInvStd][k];
    const double z = standard * f[kScale][k] + f[kBias][k], step = 1e-8;
    const double dz = dy[i] * (activation(z + step) - activation(z - step)) / (2 * step);
    if (valid) n[k] += 1, means[k] += x[i], vars[k] += x[i] * x[i];
    totals[k] += dz;
    weighteds[k] += dz * standard;
    ys[i] = activation(with_residual ? z + residual[i] : z);
    dxs[i] = dz * f[kInvStd][k] * f[kScale][k];
    if (valid && call.batch_stats) dxs[i] += standard * f[kSlope][k] + f[kConstant][k];
  }
  Values remainders(count);
  for (int64_t k = 0; k < count; ++k) {
    means[k] /= std::max(n[k], 1.);
    vars[k] = vars[k] / std::max(n[k], 1.) - means[k] * means[k];
    remainders[k] = means[k] - shift[k];
  }
  if (!shift.Matches(means) || !remainder.Matches(remainders)) return "mean";
  if (!var.Matches(vars)) return "variance";
  if (!y.Matches(ys)) return "y";
  if (!total.Matches(totals) || !weighted.Matches(weighteds) || !kept.Matches(totals)) {
    return "sums";
  }
  return dx.Matches(dxs) ? nullptr : "dx";
}

}  // namespace

// The argument is an instruction set.
int main(int, char** arguments) {
  if (!arguments[1] || !SelectInstructionSet(arguments[1])) {
    return std::puts("error: name an instruction set of this processor"), 2;
  }
  const int64_t extents[] = {1, 2, 3, 7, 16, 17, 49, 64, 129, 1031};
  const auto extent = [&] { return extents[generator() % std::size(extents)]; };
  int cases = 0, faults = 0;
  for (const char* const* name = portable.activations; *name; ++name) {
    for (Type type : {Type::kF32, Type::kF64, Type::kBF16, Type::kF16}) {
      for (int flags = 0; flags < 8; ++flags, ++cases) {
        Call call{Op::kMoments, type, type == Type::kF64 || generator() % 3 ? type : Type::kF32};
        do {
          call.groups = 1 + generator() % 3, call.outer = extent(), call.channels = extent();
          call.inner = flags & 1 ? extent() : 1;
        } while (call.groups * call.outer * call.channels * call.inner > 20000);
        call.activation = FindActivation(*name);
        call.parameter = kLeak;
        call.batch_stats = generator() % 4;
        if (const char* fault = Fault(call, kActivations.at(*name), flags & 2, flags & 4)) {
          std::printf("%s is wrong: %s, type %d, flags %d\n", fault, *name, int(type), flags);
          ++faults;
        }
      }
    }
  }
  std::printf("%s: %d of %d cases are right\n", arguments[1], cases - faults, cases);
  return faults > 0;
}
