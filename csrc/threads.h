// A parallel loop on XLA's thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>

namespace jaxbn {

// The caller claims tasks too and waits only for tasks that are running, so a pool whose threads
// are all busy cannot deadlock it.
template <class Pool>
void ParallelFor(Pool& pool, int64_t count, const std::function<void(int64_t)>& work) {
  if (count == 1) return work(0);
  struct Progress {
    std::atomic<int64_t> claimed{0}, done{0};
    std::fenv_t environment;
  };
  // A helper that starts late finds nothing to claim, and touches nothing but this.
  const auto progress = std::make_shared<Progress>();
  std::fegetenv(&progress->environment);
  const auto drain = [progress, count, work = &work] {
    for (int64_t task; (task = progress->claimed++) < count; ++progress->done) (*work)(task);
  };
  for (int64_t helpers = std::min(pool.num_threads(), count) - 1; helpers > 0; --helpers) {
    pool.Schedule([progress, drain] {
      // Every thread must treat subnormals as the caller does.
      std::fenv_t own;
      std::fegetenv(&own);
      std::fesetenv(&progress->environment);
      drain();
      std::fesetenv(&own);
    });
  }
  drain();
  while (progress->done < count) std::this_thread::yield();
}

}  // namespace jaxbn
