// The arithmetic of the four passes.
//
// A pass works on runs: a few equally spaced vectors that share their per-channel values. It has a
// Begin, a Step for each vector and an End. The run's sums stay in registers until then, and End
// moves them to doubles, so error does not grow with n.
#pragma once

#include <type_traits>

#include "activations.h"
#include "simd.h"
#include "tiles.h"

namespace jaxbn {
namespace {

// Also bounds the cancellation in Moments: a value lies within sqrt(15) deviations of its run's
// mean.
constexpr int kMaxRun = 16;

struct Run {
  int64_t at, stride, mask_at, mask_stride;
  int count;
  int64_t ahead, ahead_stride;  // values to prefetch meanwhile
  int column = 0;               // among those that go side by side; the first prefetches for all
};

template <class E, class N>
JAXBN_INLINE auto Fetch(const E* array, const Run& run, int i, N lanes) {
  if (run.column == 0) __builtin_prefetch(array + run.ahead + i * run.ahead_stride);
  return Load(array + run.at + i * run.stride, lanes);
}

// What the passes share. X is the type of x and dx, Y of y and dy, and T of the arithmetic.
// If kStaged, Begin puts the whole run through the activation, and Step takes the results.
template <class X, class Y, bool kMasked, bool kStaged>
struct Pass {
  using T = std::conditional_t<std::is_same_v<X, double>, double, float>;
  using V = Vec<T>;

  static constexpr int kValueBytes = sizeof(X);
  static constexpr bool kStagesActivation = kStaged;
  static constexpr int kFirst = 0;  // the first step that Begin leaves to do

  const Tile tile;
  V (*const staged)[kMaxRun];  // room for a run of each column

  // By default a run has nothing to sum.
  JAXBN_INLINE void End(const V*, int, double* const*) const {}

  template <class N>
  JAXBN_INLINE V LoadX(const Run& run, int i, N lanes) const {
    return Fetch(static_cast<const X*>(tile.x), run, i, lanes);
  }

  template <class N>
  JAXBN_INLINE Flags<T> Valid(const Run& run, int i, N lanes) const {
    const uint8_t* at = tile.mask + run.mask_at + i * run.mask_stride;
    return tile.inner == 1 ? Splat<T>(*at) != 0 : LoadFlags<T>(at, lanes);
  }

  struct Value {
    V centered;
    Flags<T> valid, kept;  // kept is false for NaN or Inf under the mask
  };

  template <class N>
  JAXBN_INLINE Value Center(const V* f, const Run& run, int i, N lanes) const {
    const V x = LoadX(run, i, lanes);
    const V centered = (x - f[kShift]) - f[kRemainder];
    if constexpr (!kMasked) return Value{centered, Flags<T>{}, Flags<T>{}};
    const Flags<T> valid = Valid(run, i, lanes), kept = valid | (x - x == 0);
    return Value{kept ? centered : V{}, valid, kept};
  }

  static JAXBN_INLINE V Affine(const V* f, V centered) {
    return centered * (f[kInvStd] * f[kScale]) + f[kBias];
  }

  template <class N>
  JAXBN_INLINE V LoadDy(const Run& run, int i, N lanes) const {
    return Fetch(static_cast<const Y*>(tile.dy), run, i, lanes);
  }

  template <class N>
  JAXBN_INLINE void StageGradient(const V* f, const Run& run, N lanes) const {
    if constexpr (kStaged) {
      V y[kMaxRun];
#pragma GCC unroll 1
      for (int i = 0; i < run.count; ++i) {
        y[i] = Affine(f, Center(f, run, i, lanes).centered);
        staged[run.column][i] = LoadDy(run, i, lanes);
      }
      Activations<T>::kBackwards[tile.activation](y, staged[run.column], run.count, tile.parameter);
    }
  }

  // The gradient before the activation, whose input is recomputed.
  template <class N>
  JAXBN_INLINE V Gradient(const V* f, V centered, const Run& run, int i, N lanes) const {
    if constexpr (kStaged) return staged[run.column][i];
    const V dy = LoadDy(run, i, lanes);
    return tile.activation == kRelu ? Entries<T>::Relu::Backward(Affine(f, centered), dy, 0) : dy;
  }
};

// Sums of x - shift and of its square, over valid values.
template <class X, class Y, bool kMasked, bool kStaged>
struct Moments : Pass<X, Y, kMasked, kStaged> {
  using typename Pass<X, Y, kMasked, kStaged>::T;
  using V = Vec<T>;
  static constexpr int kVectors = 1, kSums = 2, kFirst = kMasked ? 0 : 1;

  struct Partial {
    V pivot, count, sum, squares;
  };

  template <class N>
  JAXBN_INLINE Partial Begin(const V* f, const Run& run, N lanes) const {
    // The shift may be far from the mean, which only doubles can bear. A value of the run is near.
    V pivot = f[kShift], count{};
    if constexpr (kMasked) {
#pragma GCC unroll 1
      for (int i = 0; i < run.count; ++i) {
        const auto valid = this->Valid(run, i, lanes);
        pivot = valid ? this->LoadX(run, i, lanes) : pivot;
        count = valid ? count + 1 : count;
      }
    } else {
      pivot = this->LoadX(run, 0, lanes);
      count = Splat<T>(run.count);
      if constexpr (!std::is_same_v<N, Full>) {
        static constexpr T kLane[kMaxLanes] = {0, 1, 2,  3,  4,  5,  6,  7,
                                               8, 9, 10, 11, 12, 13, 14, 15};
        count = Load(kLane, Full{}) < T(lanes) ? count : V{};
      }
    }
    return {pivot, count, V{}, V{}};
  }

  template <class N>
  JAXBN_INLINE void Step(const V*, Partial& p, const Run& run, int i, N lanes) const {
    V step = this->LoadX(run, i, lanes) - p.pivot;
    if constexpr (kMasked) step = this->Valid(run, i, lanes) ? step : V{};
    p.sum += step;
    p.squares += step * step;
  }

  JAXBN_INLINE void End(const V* f, const Partial& p, double* const* sums) const {
    for (int part = 0; part < kParts<T>; ++part) {
      const Doubles gap = Widen(p.pivot, part) - Widen(f[kShift], part), near = Widen(p.sum, part);
      const Doubles far = near + Widen(p.count, part) * gap;
      AddTo(sums[0], part, far);
      AddTo(sums[1], part, Widen(p.squares, part) + gap * (near + far));
    }
  }
};

template <class X, class Y, bool kMasked, bool kStaged>
struct Normalize : Pass<X, Y, kMasked, kStaged> {
  using typename Pass<X, Y, kMasked, kStaged>::T;
  using V = Vec<T>;
  static constexpr int kVectors = kBias + 1, kSums = 0;

  template <class N>
  JAXBN_INLINE V Input(const V* f, const Run& run, int i, N lanes) const {
    const V y = this->Affine(f, this->Center(f, run, i, lanes).centered);
    const Y* residual = static_cast<const Y*>(this->tile.residual);
    return residual ? y + Fetch(residual, run, i, lanes) : y;
  }

  template <class N>
  JAXBN_INLINE int Begin(const V* f, const Run& run, N lanes) const {
    if constexpr (kStaged) {
#pragma GCC unroll 1
      for (int i = 0; i < run.count; ++i) this->staged[run.column][i] = Input(f, run, i, lanes);
      Activations<T>::kValues[this->tile.activation](this->staged[run.column], run.count,
                                                     this->tile.parameter);
    }
    return 0;
  }

  template <class N>
  JAXBN_INLINE void Step(const V* f, int, const Run& run, int i, N lanes) const {
    const Tile& tile = this->tile;
    V y = kStaged ? this->staged[run.column][i] : Input(f, run, i, lanes);
    if (!kStaged && tile.activation == kRelu) y = Entries<T>::Relu::Value(y, 0);
    Store(static_cast<Y*>(tile.out) + run.at + i * run.stride, y, lanes, tile.stream);
  }
};

// Sums of dy, of dy * (x - mean), and with a mask of dy at the values that were kept.
template <class X, class Y, bool kMasked, bool kStaged>
struct GradientSums : Pass<X, Y, kMasked, kStaged> {
  using typename Pass<X, Y, kMasked, kStaged>::T;
  using V = Vec<T>;
  static constexpr int kVectors = kBias + 1, kSums = kMasked ? 3 : 2;

  struct Partial {
    V all, weighted, kept;
  };

  template <class N>
  JAXBN_INLINE Partial Begin(const V* f, const Run& run, N lanes) const {
    this->StageGradient(f, run, lanes);
    return {V{}, V{}, V{}};
  }

  template <class N>
  JAXBN_INLINE void Step(const V* f, Partial& p, const Run& run, int i, N lanes) const {
    const auto value = this->Center(f, run, i, lanes);
    const V dy = this->Gradient(f, value.centered, run, i, lanes);
    p.all += dy;
    p.weighted += dy * value.centered;
    if constexpr (kMasked) p.kept += value.kept ? dy : V{};
  }

  JAXBN_INLINE void End(const V*, const Partial& p, double* const* sums) const {
    for (int part = 0; part < kParts<T>; ++part) {
      AddTo(sums[0], part, Widen(p.all, part));
      AddTo(sums[1], part, Widen(p.weighted, part));
      if constexpr (kMasked) AddTo(sums[2], part, Widen(p.kept, part));
    }
  }
};

template <class X, class Y, bool kMasked, bool kStaged>
struct InputGradient : Pass<X, Y, kMasked, kStaged> {
  using V = typename Pass<X, Y, kMasked, kStaged>::V;
  static constexpr int kVectors = kVectorCount, kSums = 0;

  template <class N>
  JAXBN_INLINE int Begin(const V* f, const Run& run, N lanes) const {
    this->StageGradient(f, run, lanes);
    return 0;
  }

  template <class N>
  JAXBN_INLINE void Step(const V* f, int, const Run& run, int i, N lanes) const {
    const auto value = this->Center(f, run, i, lanes);
    V dx = this->Gradient(f, value.centered, run, i, lanes) * (f[kInvStd] * f[kScale]);
    if constexpr (kMasked) dx = value.kept ? dx : V{};
    if (this->tile.batch_stats) {
      // Multiplying kSlope by kInvStd first would underflow on widely spread data.
      const V shared = (value.centered * f[kInvStd]) * f[kSlope] + f[kConstant];
      dx += kMasked ? (value.valid ? shared : V{}) : shared;
    }
    Store(static_cast<X*>(this->tile.out) + run.at + i * run.stride, dx, lanes, this->tile.stream);
  }
};

}  // namespace
}  // namespace jaxbn
