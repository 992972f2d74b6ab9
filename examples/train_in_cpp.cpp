// GRPO from C++ alone: a tiny random model learns to answer a token with the one after it.
//
//   train_in_cpp OUTPUT_FOLDER
//
// Model::load(folder) starts from a Hugging Face folder instead.

#include <cstdio>

#include "sampler/rollout.h"
#include "train/advantages.h"
#include "train/trainer.h"

namespace {

constexpr const char* kConfig = R"({
  "model_type": "llama", "vocab_size": 8, "hidden_size": 32, "intermediate_size": 64,
  "num_hidden_layers": 1, "num_attention_heads": 2
})";

double train(const treadle::Path& output) {
  const auto model = treadle::Model::random(treadle::Config::parse(kConfig));
  treadle::Trainer trainer(model);
  const std::vector<treadle::Tokens> prompts = {{0}, {1}, {2}, {3}, {4}, {5}, {6}};

  double reward = 0;
  for (uint64_t step = 1; step <= 60; ++step) {
    std::vector<treadle::Group> groups =
        treadle::Rollout(model, prompts, {.n = 16, .max_tokens = 1, .step = step}).finish();
    treadle::Scores scores;
    for (const treadle::Group& group : groups) {
      for (const treadle::Completion& completion : group.completions) {
        scores.emplace_back(completion.ids[0] == group.prompt[0] + 1 ? 1.0 : 0.0);
      }
    }
    reward = treadle::assign_advantages(groups, {&scores, 1}).mean.value_or(0);
    trainer.forward_backward(groups, treadle::GrpoLoss());
    trainer.optim_step(/*lr=*/3e-3);
    if (step % 10 == 0) std::printf("step %2d  reward %.2f\n", static_cast<int>(step), reward);
  }
  model->save(output);
  return reward;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fprintf(stderr, "usage: train_in_cpp OUTPUT_FOLDER\n");
    return 2;
  }
  try {
    return train(argv[1]) > 0.8 ? 0 : 1;
  } catch (const treadle::InputError& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 2;
  }
}
