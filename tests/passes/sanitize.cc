// Runs every pass on odd shapes, with buffers of exact size at any alignment, for the sanitizers.
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>
#include <vector>

#include "../../csrc/driver.h"

using namespace jaxbn;

namespace {

std::mt19937 generator(0);

// Ends where its allocation ends, so that AddressSanitizer sees one byte too many.
class Buffer {
 public:
  Buffer(int64_t count, int64_t size, int below) {
    const int64_t skipped = generator() % 2 * size * (generator() % 16);
    if (posix_memalign(&base_, 64, skipped + count * size)) std::abort();
    data = static_cast<uint8_t*>(base_) + skipped;
    for (int64_t i = 0; i < count * size; ++i)
      data[i] = i < 997 ? generator() % below : data[i - 997];
  }
  ~Buffer() { std::free(base_); }
  uint8_t* data;

 private:
  void* base_;
};

int64_t SizeOf(Type type) { return type == Type::kF64 ? 8 : type == Type::kF32 ? 4 : 2; }

int ActivationCount() {
  int count = 0;
  while (portable.activations[count]) ++count;
  return count;
}

void RunAllPasses(int64_t groups, int64_t outer, int64_t channels, int64_t inner) {
  const Type x_type = Type(generator() % 4);
  const Type vector_type = x_type == Type::kF64 ? x_type : Type::kF32;
  const Type y_type = generator() % 2 ? x_type : vector_type;
  const int64_t size = groups * outer * channels * inner;
  std::vector<std::unique_ptr<Buffer>> buffers;
  const auto make = [&](int64_t count, int64_t bytes, int below = 256) {
    return buffers.emplace_back(new Buffer(count, bytes, below))->data;
  };
  const auto vector = [&] { return make(groups * channels, SizeOf(vector_type)); };
  for (Op op : {Op::kMoments, Op::kNormalize, Op::kGradientSums, Op::kInputGradient}) {
    Call call{op, x_type, y_type, groups, outer, channels, inner};
    call.activation = generator() % ActivationCount();
    call.batch_stats = generator() % 2;
    call.x = make(size, SizeOf(x_type));
    if (generator() % 2) call.mask = make(size / channels, 1, 1 + generator() % 2);
    if (op > Op::kNormalize) call.dy = make(size, SizeOf(y_type));
    const int vectors = op == Op::kMoments         ? 0
                        : op == Op::kInputGradient ? kVectorCount
                                                   : kBias + 1;
    for (int v = 0; v < vectors; ++v) call.vectors[v] = vector();
    for (void*& result : call.results) result = vector();
    if (op == Op::kNormalize && generator() % 2) call.residual = make(size, SizeOf(y_type));
    if (op == Op::kNormalize) call.results[0] = make(size, SizeOf(y_type));
    if (op == Op::kInputGradient) call.results[0] = make(size, SizeOf(x_type));
    Execute(call, [](int64_t count, const auto& work) {
      for (int64_t task = 0; task < count; ++task) work(task);
    });
    buffers.clear();
  }
}

}  // namespace

int main() {
  const int64_t extents[] = {1, 1, 1, 2, 3, 7, 16, 17, 49, 64, 129, 1031, 2049, 4099, 70001};
  const auto extent = [&] { return extents[generator() % std::size(extents)]; };
  for (const char* name : {"portable", "avx2", "avx512", "avx512bf16", "neon"}) {
    if (!SelectInstructionSet(name)) continue;
    int shapes = 0;
    while (shapes < 300) {
      const int64_t groups = 1 + generator() % 3, outer = extent(), channels = extent();
      const int64_t inner = generator() % 2 ? 1 : extent();
      if (groups * outer * channels * inner > 500000) continue;
      RunAllPasses(groups, outer, channels, inner);
      ++shapes;
    }
    for (int repeat = 0; repeat < 3; ++repeat) {  // these stream their output
      RunAllPasses(1, 50001, 64, 1);
      RunAllPasses(1, 1467, 2048, 1);
      RunAllPasses(1, 47, 1000, 64);
    }
    std::printf("%s: clean on %d shapes\n", name, shapes);
  }
}
