// Runs one pass over a whole array.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "tiles.h"

namespace jaxbn {

// x is (groups, outer, channels, inner); each group and channel has statistics of its own.
struct Call {
  Op op;
  Type x_type, y_type;
  int64_t groups, outer, channels, inner;
  int activation;  // from FindActivation
  double parameter;
  bool batch_stats;
  const void* x;
  const void* dy;
  const void* residual;               // null, or like y
  const uint8_t* mask;                // null, or (groups, outer, inner)
  const void* vectors[kVectorCount];  // each (groups, channels)
  void* results[kSumCount];           // one array like x, or three vectors
};

// Calls work(0) to work(count - 1), on any threads, and returns when all are done.
using ForEach = std::function<void(int64_t count, const std::function<void(int64_t)>& work)>;

void Execute(const Call& call, const ForEach& for_each);

// Sizes of the first and the last cache. They choose how memory is fetched and written, and never
// change a result.
void SetCacheBytes(int64_t first, int64_t last);

// The index of the activation of this name, or -1.
int FindActivation(std::string_view name);

// Uses the named instruction set from now on, or the best for "", if this processor has it.
bool SelectInstructionSet(const char* name);
const char* SelectedInstructionSet();

}  // namespace jaxbn
