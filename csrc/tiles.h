// The interface between the driver and the vector loops, which exist once per instruction set.
#pragma once

#include <cstdint>

namespace jaxbn {

enum class Op { kMoments, kNormalize, kGradientSums, kInputGradient };
enum class Type { kF32, kF64, kBF16, kF16 };

// Per-channel vectors. They are float, or double for kF64.
enum Vector { kShift, kRemainder, kInvStd, kScale, kBias, kConstant, kSlope, kVectorCount };

constexpr int kSumCount = 3;
constexpr int kMaxLanes = 16;
constexpr int kCacheLine = 64;

// A rectangle of work. Value (row, channel, i) is at row * row_stride + channel * inner + i.
struct Tile {
  const void* x;
  const void* dy;
  const void* residual;  // null, or added before the activation
  void* out;
  const uint8_t* mask;  // null, or one byte at row * inner + i
  const void* vectors[kVectorCount];
  double* sums[kSumCount];  // added to; padded to a multiple of kMaxLanes
  int64_t rows, row_stride, channels, inner, length;
  int64_t prefetch_values;  // how far ahead
  int activation;           // an index into InstructionSet::activations
  double parameter;         // of the activation
  bool stream;              // write out around the cache; every vector of it is aligned
  bool batch_stats;         // whether kConstant and kSlope take part in the input gradient
};

struct InstructionSet {
  const char* name;
  const char* const* activations;  // their names, then null
  // y and dy have type y, which is x or kF32.
  void (*process)(Op op, Type x, Type y, const Tile& tile);
  // Copies count strided values into a per-channel vector.
  void (*gather)(Type type, const void* from, int64_t stride, int64_t count, void* to);
};

extern const InstructionSet portable, avx2, avx512, avx512bf16, neon;

}  // namespace jaxbn
