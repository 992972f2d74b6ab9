#include <atomic>
#include <stdexcept>

#include "backends/cpu/kernels/parallel.h"
#include "cpu/fixture.h"

namespace treadle::cpu {
namespace {

constexpr int64_t kLargeCost = 1'000'000'000;

TEST(AvailableKernels, EndWithPortable) { EXPECT_EQ(available_kernels().back()->name, "portable"); }

TEST(Parallel, BlocksCoverEachItemOnce) {
  use_threads(3);
  for (const int64_t blocks : {0, 1, 2, 7}) {
    for (const int64_t items : {0, 1, 5}) {
      std::vector<std::atomic<int>> visits(blocks * items);
      parallel_blocks(blocks, items, kLargeCost, [&](int64_t block, int64_t begin, int64_t end) {
        EXPECT_LT(begin, end);
        for (int64_t i = begin; i < end; ++i) ++visits[block * items + i];
      });
      for (const std::atomic<int>& count : visits) EXPECT_EQ(count, 1);
    }
  }
}

TEST(Parallel, StealingCoversEachItemOnce) {
  std::mt19937 random(0);
  for (int round = 0; round < 200; ++round) {
    use_threads(1 + round % 3);
    const int64_t count = random() % 300, most = 1 + random() % 12;
    std::vector<std::atomic<int>> visits(count);
    parallel_stealing(count, kLargeCost, [&](const auto& take) {
      for (Span taken = take(most); taken.length > 0; taken = take(most)) {
        EXPECT_LE(taken.length, most);
        for (int64_t i = taken.begin; i < taken.end(); ++i) ++visits[i];
      }
    });
    for (const std::atomic<int>& times : visits) EXPECT_EQ(times, 1);
  }
}

TEST(Parallel, AnIdleThreadStealsTheLaterHalfOfTheMostThatIsLeft) {
  WorkStealer items(30, 3);
  EXPECT_EQ(items.take(0, 100).length, 10);
  EXPECT_EQ(items.take(2, 4).begin, 20);
  EXPECT_EQ(items.take(0, 2).begin, 15);
  EXPECT_EQ(items.take(1, 100).end(), 15);
  EXPECT_EQ(items.take(0, 100).begin, 17);
}

TEST(Parallel, AnExceptionReachesTheCaller) {
  use_threads(2);
  const auto fail = [](int64_t) { throw std::length_error("too long"); };
  EXPECT_THROW(parallel_tasks(4, kLargeCost, fail), std::length_error);
}

TEST(Parallel, TheCallerKeepsItsDenormals) {
  use_threads(2);
  for (const int64_t cost : {int64_t{0}, kLargeCost}) {
    parallel_tasks(4, cost, [](int64_t) {});
    const volatile float smallest = std::numeric_limits<float>::min();
    EXPECT_GT(smallest / 4, 0);
  }
}

}  // namespace
}  // namespace treadle::cpu
