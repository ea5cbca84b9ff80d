// The arithmetic of the four passes, and the order in which they walk a tile.
//
// A pass works on runs: a few equally spaced vectors that share their per-feature values. These
// and the run's sums stay in registers. Sums then move to doubles, so error does not grow with n.
#include "tiles.h"

#include <type_traits>

#include "simd.h"

namespace jaxbn {
namespace {

// Also bounds the cancellation in Moments: a value lies within sqrt(15) deviations of its run's
// mean.
constexpr int kMaxRun = 16;
constexpr int64_t kPrefetchValues = 2048;

struct Run {
  int64_t at, stride, mask_at, mask_stride;
  int count;
  int64_t ahead, ahead_stride;  // values to prefetch meanwhile
};

JAXBN_INLINE int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }

// What the passes share. X is the type of x and dx, Y of y and dy, and T of the arithmetic.
template <class X, class Y, bool kMasked>
struct Pass {
  using T = std::conditional_t<std::is_same_v<X, double>, double, float>;
  using V = Vec<T>;

  static constexpr int kValueBytes = sizeof(X);

  const Tile tile;

  template <class N>
  JAXBN_INLINE V LoadX(const Run& run, int i, N lanes) const {
    __builtin_prefetch(static_cast<const X*>(tile.x) + run.ahead + i * run.ahead_stride);
    return Load(static_cast<const X*>(tile.x) + run.at + i * run.stride, lanes);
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

  // The gradient before the activation, whose input is recomputed.
  template <class N>
  JAXBN_INLINE V LoadGradient(const V* f, V centered, const Run& run, int i, N lanes) const {
    __builtin_prefetch(static_cast<const Y*>(tile.dy) + run.ahead + i * run.ahead_stride);
    const V dy = Load(static_cast<const Y*>(tile.dy) + run.at + i * run.stride, lanes);
    if (!tile.relu) return dy;
    return Affine(f, centered) > 0 ? dy : V{};
  }
};

// Sums of x - shift and of its square, over valid values.
template <class X, class Y, bool kMasked>
struct Moments : Pass<X, Y, kMasked> {
  using typename Pass<X, Y, kMasked>::T;
  using V = Vec<T>;
  static constexpr int kVectors = 1, kSums = 2;

  template <class N>
  JAXBN_INLINE void operator()(const V* f, double* const* sums, const Run& run, N lanes) const {
    // The shift may be far from the mean, which only doubles can bear. A value of the run is near.
    V pivot = f[kShift], count{}, sum{}, squares{};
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
#pragma GCC unroll 1
    for (int i = kMasked ? 0 : 1; i < run.count; ++i) {
      V step = this->LoadX(run, i, lanes) - pivot;
      if constexpr (kMasked) step = this->Valid(run, i, lanes) ? step : V{};
      sum += step;
      squares += step * step;
    }
    for (int part = 0; part < kParts<T>; ++part) {
      const Doubles gap = Widen(pivot, part) - Widen(f[kShift], part), near = Widen(sum, part);
      const Doubles far = near + Widen(count, part) * gap;
      AddTo(sums[0], part, far);
      AddTo(sums[1], part, Widen(squares, part) + gap * (near + far));
    }
  }
};

template <class X, class Y, bool kMasked>
struct Normalize : Pass<X, Y, kMasked> {
  using V = typename Pass<X, Y, kMasked>::V;
  static constexpr int kVectors = kBias + 1, kSums = 0;

  template <class N>
  JAXBN_INLINE void operator()(const V* f, double* const*, const Run& run, N lanes) const {
#pragma GCC unroll 1
    for (int i = 0; i < run.count; ++i) {
      V y = this->Affine(f, this->Center(f, run, i, lanes).centered);
      if (this->tile.relu) y = y < 0 ? V{} : y;  // keeps NaN
      Store(static_cast<Y*>(this->tile.out) + run.at + i * run.stride, y, lanes, this->tile.stream);
    }
  }
};

// Sums of dy, of dy * (x - mean), and with a mask of dy at the values that were kept.
template <class X, class Y, bool kMasked>
struct GradientSums : Pass<X, Y, kMasked> {
  using typename Pass<X, Y, kMasked>::T;
  using V = Vec<T>;
  static constexpr int kVectors = kBias + 1, kSums = kMasked ? 3 : 2;

  template <class N>
  JAXBN_INLINE void operator()(const V* f, double* const* sums, const Run& run, N lanes) const {
    V all{}, weighted{}, kept{};
#pragma GCC unroll 1
    for (int i = 0; i < run.count; ++i) {
      const auto value = this->Center(f, run, i, lanes);
      const V dy = this->LoadGradient(f, value.centered, run, i, lanes);
      all += dy;
      weighted += dy * value.centered;
      if constexpr (kMasked) kept += value.kept ? dy : V{};
    }
    for (int part = 0; part < kParts<T>; ++part) {
      AddTo(sums[0], part, Widen(all, part));
      AddTo(sums[1], part, Widen(weighted, part));
      if constexpr (kMasked) AddTo(sums[2], part, Widen(kept, part));
    }
  }
};

template <class X, class Y, bool kMasked>
struct InputGradient : Pass<X, Y, kMasked> {
  using V = typename Pass<X, Y, kMasked>::V;
  static constexpr int kVectors = kVectorCount, kSums = 0;

  template <class N>
  JAXBN_INLINE void operator()(const V* f, double* const*, const Run& run, N lanes) const {
#pragma GCC unroll 1
    for (int i = 0; i < run.count; ++i) {
      const auto value = this->Center(f, run, i, lanes);
      V dx = this->LoadGradient(f, value.centered, run, i, lanes) * (f[kInvStd] * f[kScale]);
      if constexpr (kMasked) dx = value.kept ? dx : V{};
      if (this->tile.batch_stats) {
        // Multiplying kSlope by kInvStd first would underflow on widely spread data.
        const V shared = (value.centered * f[kInvStd]) * f[kSlope] + f[kConstant];
        dx += kMasked ? (value.valid ? shared : V{}) : shared;
      }
      Store(static_cast<X*>(this->tile.out) + run.at + i * run.stride, dx, lanes,
            this->tile.stream);
    }
  }
};

// Features last: each lane is a feature, and runs go down the rows.
template <class P>
void WalkRows(const Tile& given) {
  using T = typename P::T;
  const P pass{{given}};
  const Tile& tile = pass.tile;
  // Long runs spread the cost of their set-up, but down wide rows they read too many streams.
  const bool wide = tile.row_stride * P::kValueBytes >= 1024;
  const int block = !wide ? (P::kSums ? kMaxRun : 8) : P::kSums && P::kValueBytes == 2 ? 8 : 4;
  const bool whole_rows = tile.features == tile.row_stride;
  const int64_t lead = (kPrefetchValues / tile.row_stride / block + 1) * block;
  for (int64_t row = 0; row < tile.rows; row += block) {
    const int count = Min(block, tile.rows - row);
    const auto column = [&](int64_t feature, auto lanes) __attribute__((always_inline)) {
      Vec<T> f[kVectorCount];
      double* sums[kSumCount];
      for (int v = 0; v < P::kVectors; ++v) {
        f[v] = Load(static_cast<const T*>(tile.vectors[v]) + feature, lanes);
      }
      for (int s = 0; s < P::kSums; ++s) sums[s] = tile.sums[s] + feature;
      const int64_t at = row * tile.row_stride + feature;
      // The walk zigzags through a block, which defeats the hardware's prefetcher. So a later
      // block is fetched meanwhile, in address order if it is in one piece.
      const int64_t ahead = (row + lead) * tile.row_stride + feature * (whole_rows ? block : 1);
      const int64_t ahead_stride = whole_rows ? kLanes<T> : tile.row_stride;
      pass(f, sums, Run{at, tile.row_stride, row, 1, count, ahead, ahead_stride}, lanes);
    };
    int64_t feature = 0;
    for (; feature + kLanes<T> <= tile.features; feature += kLanes<T>) column(feature, Full{});
    if (feature < tile.features) column(feature, int(tile.features - feature));
  }
}

// Features first: all lanes are one feature. Runs go along its plane, or down the rows where
// planes are too short to pay for a run's sums.
template <class P>
void WalkPlanes(const Tile& given) {
  using T = typename P::T;
  constexpr int kWidth = kLanes<T>;
  const P pass{{given}};
  const Tile& tile = pass.tile;
  const int64_t vectors = tile.length / kWidth;
  const int tail = tile.length % kWidth;
  const bool down = vectors < Min(kMaxRun, tile.rows);
  const int block = !down ? 1 : P::kSums ? kMaxRun : 4;
  for (int64_t row = 0; row < tile.rows; row += block) {
    for (int64_t feature = 0; feature < tile.features; ++feature) {
      Vec<T> f[kVectorCount];
      for (int v = 0; v < P::kVectors; ++v) {
        f[v] = Splat(static_cast<const T*>(tile.vectors[v])[feature]);
      }
      double by_lane[kSumCount][kWidth] = {};
      double* const sums[kSumCount] = {by_lane[0], by_lane[1], by_lane[2]};
      const auto run = [&](int64_t vector, int64_t along) {
        const int64_t at = row * tile.row_stride + feature * tile.inner + vector * kWidth;
        const int64_t mask_at = row * tile.inner + vector * kWidth;
        if (down) {
          const int count = Min(block, tile.rows - row);
          const int64_t ahead = at + kPrefetchValues / block;
          return Run{at, tile.row_stride, mask_at, tile.inner, count, ahead, tile.row_stride};
        }
        const int count = Min(kMaxRun, along);
        return Run{at, kWidth, mask_at, kWidth, count, at + kPrefetchValues, kWidth};
      };
      for (int64_t v = 0; v < vectors; v += down ? 1 : kMaxRun) {
        pass(f, sums, run(v, vectors - v), Full{});
      }
      if (tail) pass(f, sums, run(vectors, 1), tail);
      for (int s = 0; s < P::kSums; ++s) {
        double total = 0;
        for (double lane : by_lane[s]) total += lane;
        tile.sums[s][feature] += total;
      }
    }
  }
}

template <template <class, class, bool> class P, class X, class Y>
void Walk(const Tile& tile) {
  if (tile.inner == 1) {
    tile.mask ? WalkRows<P<X, Y, true>>(tile) : WalkRows<P<X, Y, false>>(tile);
  } else {
    tile.mask ? WalkPlanes<P<X, Y, true>>(tile) : WalkPlanes<P<X, Y, false>>(tile);
  }
  if (tile.stream) EndStreaming();
}

template <class X, class Y>
void ProcessAs(Op op, const Tile& tile) {
  switch (op) {
    case Op::kMoments:
      return Walk<Moments, X, X>(tile);
    case Op::kNormalize:
      return Walk<Normalize, X, Y>(tile);
    case Op::kGradientSums:
      return Walk<GradientSums, X, Y>(tile);
    case Op::kInputGradient:
      return Walk<InputGradient, X, Y>(tile);
  }
}

void Process(Op op, Type x, Type y, const Tile& tile) {
  switch (x) {
    case Type::kF32:
      return ProcessAs<float, float>(op, tile);
    case Type::kF64:
      return ProcessAs<double, double>(op, tile);
    case Type::kBF16:
      return y == x ? ProcessAs<BF16, BF16>(op, tile) : ProcessAs<BF16, float>(op, tile);
    case Type::kF16:
      return y == x ? ProcessAs<F16, F16>(op, tile) : ProcessAs<F16, float>(op, tile);
  }
}

template <class X, class T>
void GatherAs(const void* from, int64_t stride, int64_t count, void* to) {
  const X* x = static_cast<const X*>(from);
  T* out = static_cast<T*>(to);
  int64_t i = 0;
  for (; stride == 1 && i + kLanes<T> <= count; i += kLanes<T>) {
    Write(out + i, Load(x + i, Full{}), Full{});
  }
  for (; i < count; ++i) out[i] = Load(x + i * stride, 1)[0];
}

void Gather(Type type, const void* from, int64_t stride, int64_t count, void* to) {
  switch (type) {
    case Type::kF32:
      return GatherAs<float, float>(from, stride, count, to);
    case Type::kF64:
      return GatherAs<double, double>(from, stride, count, to);
    case Type::kBF16:
      return GatherAs<BF16, float>(from, stride, count, to);
    case Type::kF16:
      return GatherAs<F16, float>(from, stride, count, to);
  }
}

}  // namespace

#define JAXBN_QUOTE(name) #name
#define JAXBN_NAME(name) JAXBN_QUOTE(name)
const InstructionSet JAXBN_ISA = {JAXBN_NAME(JAXBN_ISA), Process, Gather};

}  // namespace jaxbn
