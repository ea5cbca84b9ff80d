// Cuts an array into tiles and combines their sums. The cut depends on the shape alone and sums
// are added in a fixed order, so results do not depend on the threads.
#include "driver.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

namespace jaxbn {
namespace {

constexpr int64_t kTaskValues = 1 << 16;  // the least work that is worth a thread
constexpr int64_t kMaxTileWidth = 2048;
constexpr int64_t kMinRows = 192;        // keeps partial sums small beside x
constexpr int64_t kMinRowValues = 2048;  // that a tile takes from a row of planes
constexpr int64_t kMaxRowBlocks = 128;

std::atomic<const InstructionSet*> selected{&portable};
std::atomic<int64_t> first_cache_bytes{1 << 15}, last_cache_bytes{1 << 25};

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }
int64_t SizeOf(Type type) { return type == Type::kF64 ? 8 : type == Type::kF32 ? 4 : 2; }

const void* Offset(const void* base, int64_t values, Type type) {
  return base ? static_cast<const char*>(base) + values * SizeOf(type) : nullptr;
}

// malloc often hands XLA fresh memory for a large output, and faulting it in by small pages takes
// several times as long as the pass.
void AskForHugePages([[maybe_unused]] void* output, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 1 << 21;
  const int64_t start = reinterpret_cast<intptr_t>(output);
  const int64_t first = RoundUp(start, kHugePage), end = (start + bytes) / kHugePage * kHugePage;
  if (end > first) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

struct Tiling {
  int64_t fold = 1;  // rows seen as one, so that few channels still fill the vectors
  int64_t rows, width;
  int64_t tile_rows, tile_width, tile_length;
  int64_t row_blocks, width_blocks, length_blocks;

  explicit Tiling(const Call& call) {
    const int64_t to_fill = kMaxLanes / std::gcd<int64_t>(call.channels, kMaxLanes);
    if (call.inner == 1 && !call.mask && call.channels < 128 && call.outer >= 32 * to_fill) {
      fold = to_fill;
    }
    rows = call.outer / fold;
    width = call.channels * fold;
    tile_length = std::min(call.inner, kTaskValues);
    if (call.inner == 1) {  // whole rows if it can, which the memory delivers fastest
      tile_width = std::min(width, RoundUp(CeilDiv(width, CeilDiv(width, kMaxTileWidth)), 64));
    } else {
      tile_width = std::min({width, kMaxTileWidth, CeilDiv(kMinRowValues, tile_length)});
    }
    // Each tile starts with nothing prefetched, so a large array gets larger ones.
    const int64_t values = std::clamp(rows * width * call.inner / 32, kTaskValues, 4 * kTaskValues);
    tile_rows = std::max({CeilDiv(values, tile_width * tile_length), CeilDiv(kMinRows, tile_length),
                          CeilDiv(rows, kMaxRowBlocks)});
    if (tile_rows > 4) tile_rows = RoundUp(tile_rows, 16);
    row_blocks = CeilDiv(rows, tile_rows);
    width_blocks = CeilDiv(width, tile_width);
    length_blocks = CeilDiv(call.inner, tile_length);
  }

  // Sets of partial sums in a group.
  int64_t parts() const { return row_blocks * length_blocks; }
  // Whether a tile sees all values of its channels, and can finish them by itself.
  bool self_contained() const { return parts() == 1 && fold == 1; }
};

// One pass, with per-channel values of type T.
template <class T>
class Sweep {
 public:
  Sweep(const Call& call, const ForEach& for_each)
      : call_(call), for_each_(for_each), tiling_(call), isa_(*selected) {}

  void Execute() {
    if (call_.op == Op::kMoments) return Moments();
    if (!reduces()) AskForHugePages(call_.results[0], size() * SizeOf(output_type()));
    ProcessTiles();
  }

 private:
  int64_t size() const { return call_.groups * call_.outer * call_.channels * call_.inner; }
  bool reduces() const { return call_.op == Op::kMoments || call_.op == Op::kGradientSums; }
  Type output_type() const { return call_.op == Op::kNormalize ? call_.y_type : call_.x_type; }
  int sum_count() const {
    return !reduces() ? 0 : call_.op == Op::kGradientSums && call_.mask ? 3 : 2;
  }

  T* Result(int index, int64_t group) const {
    return static_cast<T*>(call_.results[index]) + group * call_.channels;
  }

  double* Sums(int64_t group, int64_t part, int index) {
    return &sums_[((group * tiling_.parts() + part) * sum_count() + index) * tiling_.width];
  }

  // Spreads count items, which together touch the given number of values, over the threads.
  template <class F>
  void InTasks(int64_t count, int64_t values, F work) {
    const int64_t step = CeilDiv(count, std::max<int64_t>(1, values / kTaskValues));
    for_each_(CeilDiv(count, step), [&](int64_t task) {
      for (int64_t i = task * step; i < std::min(count, (task + 1) * step); ++i) work(i);
    });
  }

  void ProcessTiles() {
    const Tiling& t = tiling_;
    std::vector<T> repeated(t.fold > 1 ? kVectorCount * call_.groups * t.width : 0);
    const T* vectors[kVectorCount];
    for (int v = 0; v < kVectorCount; ++v) {
      vectors[v] = static_cast<const T*>(call_.vectors[v]);
      if (!vectors[v] || t.fold == 1) continue;
      T* to = &repeated[v * call_.groups * t.width];
      for (int64_t i = 0; i < call_.groups * t.fold; ++i) {
        const T* from = vectors[v] + i / t.fold * call_.channels;
        std::copy_n(from, call_.channels, to + i * call_.channels);
      }
      vectors[v] = to;
    }
    const bool combines = reduces() && !t.self_contained();
    if (combines) sums_.resize(call_.groups * t.parts() * sum_count() * t.width);
    const int64_t tiles = call_.groups * t.parts() * t.width_blocks;
    // A map follows a reduction, so it starts at the end, which is still in cache.
    InTasks(tiles, size(), [&](int64_t i) { ProcessTile(reduces() ? i : tiles - 1 - i, vectors); });
    if (!combines) return;
    InTasks(call_.groups, sums_.size(), [&](int64_t group) {
      double* totals[kSumCount];
      for (int s = 0; s < sum_count(); ++s) totals[s] = Total(group, s);
      Finish(group, 0, call_.channels, totals);
    });
  }

  void ProcessTile(int64_t index, const T* const* vectors) {
    const Tiling& t = tiling_;
    const int64_t channel = index % t.width_blocks * t.tile_width;
    const int64_t part = index / t.width_blocks % t.parts();
    const int64_t group = index / t.width_blocks / t.parts();
    const int64_t row = part / t.length_blocks * t.tile_rows;
    const int64_t start = part % t.length_blocks * t.tile_length;

    Tile tile{};
    tile.row_stride = t.width * call_.inner;
    tile.inner = call_.inner;
    tile.prefetch_values = first_cache_bytes / 16;  // half of that cache, in x and dy as floats
    tile.length = std::min(t.tile_length, call_.inner - start);
    tile.activation = call_.activation;
    tile.parameter = call_.parameter;
    tile.batch_stats = call_.batch_stats;
    if (call_.mask) tile.mask = call_.mask + (group * call_.outer + row) * call_.inner + start;
    for (int v = 0; v < kVectorCount; ++v) {
      if (vectors[v]) tile.vectors[v] = vectors[v] + group * t.width + channel;
    }
    // On the stack, since threads would fight over neighbouring partial sums.
    alignas(kCacheLine) double sums[kSumCount][kMaxTileWidth];
    const int64_t channels = std::min(t.tile_width, t.width - channel);
    for (int s = 0; s < sum_count(); ++s) {
      tile.sums[s] = sums[s];
      std::fill_n(sums[s], RoundUp(channels, kMaxLanes), 0);
    }
    const auto process = [&](int64_t first_row, int64_t rows, int64_t width) {
      const int64_t at = (group * call_.outer * call_.channels + channel) * call_.inner +
                         first_row * tile.row_stride + start;
      tile.x = Offset(call_.x, at, call_.x_type);
      tile.dy = Offset(call_.dy, at, call_.y_type);
      tile.residual = Offset(call_.residual, at, call_.y_type);
      if (!reduces()) {
        const Type type = output_type();
        tile.out = const_cast<void*>(Offset(call_.results[0], at, type));
        const int64_t line_bytes = (call_.inner == 1 ? t.width : call_.inner) * SizeOf(type);
        // x, y, dy and dx would fill most of the cache, and the output push x out.
        tile.stream = 6 * size() * SizeOf(type) >= last_cache_bytes &&
                      line_bytes % kCacheLine == 0 &&
                      reinterpret_cast<uintptr_t>(tile.out) % kCacheLine == 0;
      }
      tile.rows = rows;
      tile.channels = std::min(t.tile_width, width - channel);
      if (tile.channels > 0) isa_.process(call_.op, call_.x_type, call_.y_type, tile);
    };
    process(row, std::min(t.tile_rows, t.rows - row), t.width);
    // What is left after folding is a last, shorter row.
    if (row + t.tile_rows >= t.rows) process(t.rows, 1, call_.outer % t.fold * call_.channels);
    if (reduces() && t.self_contained()) return Finish(group, channel, channels, tile.sums);
    for (int s = 0; s < sum_count(); ++s) {
      std::copy_n(sums[s], channels, Sums(group, part, s) + channel);
    }
  }

  // Adds up a group's partial sums; the result has one entry a channel.
  double* Total(int64_t group, int index) {
    double* total = Sums(group, 0, index);
    for (int64_t part = 1; part < tiling_.parts(); ++part) {
      const double* more = Sums(group, part, index);
      for (int64_t i = 0; i < tiling_.width; ++i) total[i] += more[i];
    }
    for (int64_t at = call_.channels; at < tiling_.width; at += call_.channels) {
      for (int64_t i = 0; i < call_.channels; ++i) total[i] += total[at + i];
    }
    return total;
  }

  void Moments() {
    const int64_t values = call_.outer * call_.inner, channels = call_.channels;
    counts_.assign(call_.groups, values);
    // The first shift is a valid value, which makes a constant channel exact.
    for (int64_t group = 0; group < call_.groups; ++group) {
      int64_t first = 0;
      if (call_.mask) {
        const uint8_t* mask = call_.mask + group * values;
        counts_[group] -= std::count(mask, mask + values, 0);
        first = std::find_if(mask, mask + values, [](uint8_t valid) { return valid; }) - mask;
      }
      if (first == values) {
        std::fill_n(Result(0, group), channels, 0);
        continue;
      }
      const int64_t row = group * call_.outer + first / call_.inner;
      const int64_t at = row * channels * call_.inner + first % call_.inner;
      isa_.gather(call_.x_type, Offset(call_.x, at, call_.x_type), call_.inner, channels,
                  Result(0, group));
    }
    call_.vectors[kShift] = call_.results[0];
    ProcessTiles();
    if (far_shift_) ProcessTiles();
  }

  // Turns the sums of count channels, from the first on, into results.
  void Finish(int64_t group, int64_t first, int64_t count, double* const* sums) {
    T* results[kSumCount];
    for (int r = 0; r < kSumCount; ++r) results[r] = Result(r, group) + first;
    if (call_.op == Op::kGradientSums) {
      const T* inv_std = static_cast<const T*>(call_.vectors[kInvStd]) + group * call_.channels;
      std::copy_n(sums[0], count, results[0]);
      std::transform(sums[1], sums[1] + count, inv_std + first, results[1], std::multiplies<>());
      std::copy_n(sums[call_.mask ? 2 : 0], count, results[2]);
      return;
    }
    const double share = 1.0 / std::max<int64_t>(counts_[group], 1);
    const auto [shift, remainder, var] = results;
    bool far = false;
    for (int64_t i = 0; i < count; ++i) {
      const double old = shift[i], gap = sums[0][i] * share;
      const double variance = sums[1][i] * share - gap * gap;
      shift[i] = old + gap;
      remainder[i] = (old - shift[i]) + gap;
      var[i] = std::abs(variance);
      // Double sums have digits to spare for a far shift with float data, but not with doubles.
      if constexpr (sizeof(T) == sizeof(double)) far |= gap * gap > 64 * variance;
    }
    if (far) far_shift_ = true;
  }

  Call call_;
  const ForEach& for_each_;
  const Tiling tiling_;
  const InstructionSet& isa_;
  std::vector<double> sums_;
  std::vector<int64_t> counts_;
  std::atomic<bool> far_shift_{false};
};

}  // namespace

void Execute(const Call& given, const ForEach& for_each) {
  Call call = given;
  if (call.channels == 1) {  // a lone channel is one long plane
    call.inner *= call.outer;
    call.outer = 1;
  }
  if (call.x_type == Type::kF64) {
    Sweep<double>(call, for_each).Execute();
  } else {
    Sweep<float>(call, for_each).Execute();
  }
}

void SetCacheBytes(int64_t first, int64_t last) {
  first_cache_bytes = first;
  last_cache_bytes = last;
}

int FindActivation(std::string_view name) {
  for (int index = 0; portable.activations[index]; ++index) {
    if (name == portable.activations[index]) return index;
  }
  return -1;
}

const char* SelectedInstructionSet() { return selected.load()->name; }

bool SelectInstructionSet(const char* name) {
  std::vector<const InstructionSet*> usable;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    if (__builtin_cpu_supports("avx512bf16")) usable.push_back(&avx512bf16);
    usable.push_back(&avx512);
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) usable.push_back(&avx2);
#elif defined(__aarch64__)
  usable.push_back(&neon);
#endif
  usable.push_back(&portable);
  for (const InstructionSet* isa : usable) {
    if (*name == '\0' || std::strcmp(name, isa->name) == 0) {
      selected = isa;
      return true;
    }
  }
  return false;
}

}  // namespace jaxbn
