// No rows, rows beyond 32-bit offsets, and shapes that the kernels must turn down.
#include <sys/mman.h>

#include <cstring>

#include "cuda/fixture.h"

namespace treadle::cuda {
namespace {

// Any read or write would go through a null pointer.
TEST(CudaLimits, NoRowsTouchNothing) {
  const Kernels& k = host::kernels();
  HostQueue queue;
  const Attention attention{.heads = 2, .key_width = 8, .value_width = 8};
  const Router router{.experts = 4, .k = 2};
  const float frequency = 1;
  EXPECT_TRUE(k.norm(queue, {{0, 8}}));
  EXPECT_TRUE(k.norm_grad(queue, {{0, 8}}));
  EXPECT_TRUE(k.rope_table(queue, {.host_frequencies = &frequency, .frequencies = 1}));
  k.rope(queue, {.heads = 1, .head_dim = 8, .table_width = 8});
  k.move_rows(queue, {.width = 8});
  k.add_rows(queue, {.width = 8});
  k.activation(queue, {.width = 8, .stride = 8}, {});
  k.activation_grad(queue, {.width = 8, .stride = 8}, {}, {}, {});
  k.logprobs(queue, {.vocab = 8}, nullptr, nullptr);
  k.logits_grad(queue, {.vocab = 8}, nullptr, nullptr, {});
  k.join_vocabulary(queue, {.shares = 2, .vocab = 8});
  EXPECT_TRUE(k.sample(queue, {.vocab = 8}));
  EXPECT_TRUE(k.attention(queue, attention, {}, {}));
  EXPECT_TRUE(k.latent_attention_grad(queue, attention, {}));
  EXPECT_TRUE(k.index_top_k(queue, {.heads = 2, .head_dim = 8, .top_k = 4}));
  EXPECT_TRUE(k.select_experts(queue, router, {}, 1, 1, nullptr));
  k.expert_weights(queue, router, nullptr, true, 1, {});
  k.combine(queue, {.k = 2, .width = 8}, {});
  k.combine_grad(queue, {.k = 2, .width = 8}, {}, {}, {});
  const In bf16{nullptr, true};
  const Groups groups{.count = 2, .outputs = 8, .inputs = 8};
  queue.limits.shared_bytes = int64_t{99} * 1024;
  EXPECT_TRUE(k.grouped_linear(queue, groups, bf16, bf16, {}));
  EXPECT_TRUE(k.grouped_linear_input_grad(queue, groups, bf16, bf16, {}));
  EXPECT_TRUE(k.grouped_linear_weight_grad(queue, groups, bf16, bf16, nullptr));
  k.unpack(queue, {.size = 64, .scale_bytes = 4});
  k.adamw(queue, {.beta1 = 0.9, .beta2 = 0.9});
  k.add_squares(queue, nullptr, 0, nullptr);
  EXPECT_EQ(queue.scratch_bytes, 0);
}

TEST(CudaLimits, WhatDoesNotFitIsTurnedDownBeforeAnyLaunch) {
  const Kernels& k = host::kernels();
  HostQueue queue;
  EXPECT_FALSE(k.norm(queue, {{1, 8200}}));
  EXPECT_FALSE(k.norm_grad(queue, {{1, 4097}}));
  EXPECT_FALSE(k.rope_table(queue, {.rows = 1, .frequencies = 513}));
  EXPECT_FALSE(k.sample(queue, {.vocab = (1 << 23) + 1, .draws = 1}));
  EXPECT_FALSE(k.attention(queue, {{1}, 1, 1, 520, 520}, {}, {}));
  EXPECT_FALSE(k.attention(queue, {{1}, 1, 1, 4096, 8}, {}, {}));
  EXPECT_FALSE(k.attention(queue, {{1}, 1, 1, 8, 8, 1, {nullptr, true}}, {}, {}));
  EXPECT_FALSE(k.latent_attention_grad(queue, {{1}, 1, 1, 648, 8}, {}));
  EXPECT_FALSE(k.index_top_k(queue, {{1}, 32, 1024, 4}));
  EXPECT_FALSE(k.select_experts(queue, {{}, 1, 1 << 14, 2}, {}, 1, 1, nullptr));
}

TEST(CudaLimits, ACardWithLessSharedMemoryTurnsDownOnlyWhatNeedsMore) {
  const Kernels& k = host::kernels();
  const In bf16{nullptr, true};
  const Attention glm{.heads = 64, .key_width = 576, .value_width = 512, .q = bf16, .k = bf16};
  const Attention qwen{.heads = 32,
                       .kv_heads = 8,
                       .key_width = 128,
                       .value_width = 128,
                       .q = bf16,
                       .k = bf16,
                       .v = bf16};
  HostQueue queue;
  EXPECT_TRUE(k.latent_attention_grad(queue, glm, {.dout = bf16}));
  queue.limits.shared_bytes = int64_t{99} * 1024;
  EXPECT_FALSE(k.latent_attention_grad(queue, glm, {.dout = bf16}));
  EXPECT_TRUE(k.attention(queue, qwen, {nullptr, true}, {}));
}

// The cache is 8 GiB of addresses, of which one page is ever touched.
TEST(CudaLimits, ACacheRowMayLieBeyondFourBillionElements) {
  constexpr int kWidth = 16;
  constexpr int32_t kSlot = (1 << 28) + 3, kSlots[] = {kSlot, kSlot + 1}, kZero = 0, kTwo = 2;
  constexpr size_t kBytes = size_t{kSlot + 2} * kWidth * 2;
  void* const memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) GTEST_SKIP() << "this machine does not lend that many addresses";
  const Kernels& k = host::kernels();
  HostQueue queue;
  const Storage bf16{true};
  const Out cache{memory, true};
  const In written{memory, true};
  const Array ones(Doubles(kWidth, 1), bf16), threes(Doubles(kWidth, 3), bf16);
  const Array zeros(Doubles(kWidth), bf16);
  Doubles no_turn(kWidth);
  std::fill_n(no_turn.begin(), kWidth / 2, 1);

  k.move_rows(queue, {1, kWidth, ones, nullptr, kSlots, cache});
  k.rope(queue,
         {1, 1, kWidth, 0, kWidth, false, false, threes, Array(no_turn, {}), kSlots + 1, cache});
  Array row(kWidth, bf16), lse(1, {});
  std::memcpy(Out(row).data, static_cast<char*>(memory) + kBytes - size_t{2} * kWidth,
              size_t{2} * kWidth);
  EXPECT_EQ(row.values(), threes.values());
  k.move_rows(queue, {1, kWidth, written, kSlots, nullptr, row});
  EXPECT_EQ(row.values(), ones.values());

  const VisibleKeys keys{1, kSlots, &kZero, &kTwo, 2};
  ASSERT_TRUE(k.attention(queue, {keys, 1, 1, kWidth, kWidth, 1, zeros, written}, row, lse));
  EXPECT_EQ(row.values(), Doubles(kWidth, 2));
  int32_t best = -1;
  ASSERT_TRUE(k.index_top_k(queue, {keys, 1, kWidth, 1, ones, written, ones, &best}));
  EXPECT_EQ(best, 1);
  munmap(memory, kBytes);
}

}  // namespace
}  // namespace treadle::cuda
