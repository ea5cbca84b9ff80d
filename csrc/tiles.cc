// The order in which a pass walks a tile.
#include "tiles.h"

#include <utility>

#include "passes.h"
#include "simd.h"

namespace jaxbn {
namespace {

constexpr JAXBN_INLINE int64_t Fewer(int64_t a, int64_t b) { return a < b ? a : b; }

// AVX2 streams a cache line in parts, and is many times slower if other lines come between them.
JAXBN_INLINE bool StreamsInParts(const Tile& tile) { return kBytes == 32 && tile.stream; }

// Narrow vectors go down the rows side by side, a cache line at a time.
template <class P>
constexpr int kAbreast =
    kBytes == kCacheLine ? 1 : Fewer(4, kCacheLine / (kLanes<typename P::T> * P::kValueBytes));

// A run, with its per-channel values and the place for its sums.
template <class T>
struct Column {
  Run run;
  Vec<T> f[kVectorCount];
  double* sums[kSumCount];
};

// Takes columns of one length side by side, a step at a time.
template <class P, class N, class... Columns>
JAXBN_INLINE void Advance(const P& pass, N lanes, const Columns&... columns) {
  const int counts[] = {columns.run.count...};
  [&](auto... partial) __attribute__((always_inline)) {
#pragma GCC unroll 1
    for (int i = P::kFirst; i < counts[0]; ++i) {
      (pass.Step(columns.f, partial, columns.run, i, lanes), ...);
    }
    (pass.End(columns.f, partial, columns.sums), ...);
  }(pass.Begin(columns.f, columns.run, lanes)...);
}

// Long runs spread the cost of their set-up, but down wide rows they read too many streams.
template <class P>
int RowsInRun(const Tile& tile) {
  const int64_t row_bytes = tile.row_stride * P::kValueBytes;
  if (row_bytes < 1024) return P::kSums || P::kStagesActivation ? kMaxRun : 8;
  if (P::kSums) return P::kValueBytes == 2 && kAbreast<P> > 1 ? kMaxRun : 8;
  // Streaming to several rows that are whole pages apart is slow too.
  return StreamsInParts(tile) && row_bytes % 4096 == 0 ? 1 : 8;
}

// Channels last: each lane is a channel, and runs go down the rows. k counts to kAbreast.
template <class P, int... k>
void WalkRows(const Tile& given, std::integer_sequence<int, k...>) {
  using T = typename P::T;
  constexpr int kWidth = kLanes<T>, kSpan = kAbreast<P> * kWidth;
  Vec<T> staged[kAbreast<P>][kMaxRun];
  const P pass{{given, staged}};
  const Tile& tile = pass.tile;
  const int block = RowsInRun<P>(tile);
  const bool whole_rows = tile.channels == tile.row_stride;
  const int64_t lead = (tile.prefetch_values / tile.row_stride / block + 1) * block;
  for (int64_t row = 0; row < tile.rows; row += block) {
    const int count = Fewer(block, tile.rows - row);
    const auto column = [&](int64_t channel, auto lanes, int index) __attribute__((always_inline)) {
      Column<T> c;
      for (int v = 0; v < P::kVectors; ++v) {
        c.f[v] = Load(static_cast<const T*>(tile.vectors[v]) + channel, lanes);
      }
      for (int s = 0; s < P::kSums; ++s) c.sums[s] = tile.sums[s] + channel;
      const int64_t at = row * tile.row_stride + channel;
      // The walk zigzags through a block, which defeats the hardware's prefetcher. So a later
      // block is fetched meanwhile, in address order if it is in one piece.
      const int64_t ahead = (row + lead) * tile.row_stride + channel * (whole_rows ? block : 1);
      const int64_t ahead_stride = whole_rows ? kSpan : tile.row_stride;
      c.run = Run{at, tile.row_stride, row, 1, count, ahead, ahead_stride, index};
      return c;
    };
    int64_t channel = 0;
    for (; channel + kSpan <= tile.channels; channel += kSpan) {
      Advance(pass, Full{}, column(channel + k * kWidth, Full{}, k)...);
    }
    for (; kSpan > kWidth && channel + kWidth <= tile.channels; channel += kWidth) {
      Advance(pass, Full{}, column(channel, Full{}, 0));
    }
    if (const int tail = tile.channels - channel) Advance(pass, tail, column(channel, tail, 0));
  }
}

// Channels first: all lanes are one channel. Runs go along its plane, or down the rows where
// planes are too short to pay for a run's sums.
template <class P>
void WalkPlanes(const Tile& given) {
  using T = typename P::T;
  constexpr int kWidth = kLanes<T>;
  Vec<T> staged[1][kMaxRun];
  const P pass{{given, staged}};
  const Tile& tile = pass.tile;
  const int64_t vectors = tile.length / kWidth;
  const int tail = tile.length % kWidth;
  const bool down = vectors < Fewer(kMaxRun, tile.rows) && !StreamsInParts(tile);
  const int block = !down ? 1 : P::kSums ? kMaxRun : 4;
  for (int64_t row = 0; row < tile.rows; row += block) {
    for (int64_t channel = 0; channel < tile.channels; ++channel) {
      Column<T> c;
      for (int v = 0; v < P::kVectors; ++v) {
        c.f[v] = Splat(static_cast<const T*>(tile.vectors[v])[channel]);
      }
      double by_lane[kSumCount][kWidth] = {};
      for (int s = 0; s < P::kSums; ++s) c.sums[s] = by_lane[s];
      const auto run = [&](int64_t vector, int64_t along) {
        const int64_t at = row * tile.row_stride + channel * tile.inner + vector * kWidth;
        const int64_t mask_at = row * tile.inner + vector * kWidth;
        if (down) {
          const int count = Fewer(block, tile.rows - row);
          const int64_t ahead = at + tile.prefetch_values / block;
          return Run{at, tile.row_stride, mask_at, tile.inner, count, ahead, tile.row_stride};
        }
        const int count = Fewer(kMaxRun, along);
        return Run{at, kWidth, mask_at, kWidth, count, at + tile.prefetch_values, kWidth};
      };
      for (int64_t v = 0; v < vectors; v += down ? 1 : kMaxRun) {
        c.run = run(v, vectors - v);
        Advance(pass, Full{}, c);
      }
      c.run = run(vectors, 1);
      if (tail) Advance(pass, tail, c);
      for (int s = 0; s < P::kSums; ++s) {
        double total = 0;
        for (double lane : by_lane[s]) total += lane;
        tile.sums[s][channel] += total;
      }
    }
  }
}

template <class P>
void Walk(const Tile& tile) {
  tile.inner == 1 ? WalkRows<P>(tile, std::make_integer_sequence<int, kAbreast<P>>{})
                  : WalkPlanes<P>(tile);
  if (tile.stream) EndStreaming();
}

template <template <class, class, bool, bool> class P, class X, class Y, bool kStaged>
void WalkAny(const Tile& tile) {
  tile.mask ? Walk<P<X, Y, true, kStaged>>(tile) : Walk<P<X, Y, false, kStaged>>(tile);
}

template <template <class, class, bool, bool> class P, class X, class Y>
void WalkActivated(const Tile& tile) {
  tile.activation > kRelu ? WalkAny<P, X, Y, true>(tile) : WalkAny<P, X, Y, false>(tile);
}

template <class X, class Y>
void ProcessAs(Op op, const Tile& tile) {
  switch (op) {
    case Op::kMoments:
      return WalkAny<Moments, X, X, false>(tile);
    case Op::kNormalize:
      return WalkActivated<Normalize, X, Y>(tile);
    case Op::kGradientSums:
      return WalkActivated<GradientSums, X, Y>(tile);
    case Op::kInputGradient:
      return WalkActivated<InputGradient, X, Y>(tile);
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
const InstructionSet JAXBN_ISA = {JAXBN_NAME(JAXBN_ISA), Activations<float>::kNames, Process,
                                  Gather};

}  // namespace jaxbn
