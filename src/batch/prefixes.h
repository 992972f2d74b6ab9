// Which tokens of sequences go through the model, and which of those they share.
#pragma once

#include "batch/sequence.h"

namespace treadle {

enum class Coverage {
  targets,  // Tokens that no target depends on are left out.
  // Every token, for losses that cover them all. Sequences share a token only if they share the
  // next one too, so that every row has one next token.
  whole,
};

// Sequences go by their index. They must outlive this.
class Prefixes {
 public:
  Prefixes(std::span<const Sequence> sequences, Coverage coverage);

  const Sequence& sequence(int32_t index) const { return sequences_[index]; }
  bool is_whole() const { return is_whole_; }
  // The tokens that go through the model.
  std::span<const int32_t> fed(int32_t index) const { return fed_[index]; }
  // How many of those, from the first on, are computed once for both.
  int64_t shared(int32_t a, int32_t b) const;
  // The order of a walk through their prefix tree, in which each shares most with its neighbours.
  bool precedes(int32_t a, int32_t b) const;
  void sort(std::vector<int32_t>& indices) const;

 private:
  std::span<const Sequence> sequences_;
  bool is_whole_;
  std::vector<std::span<const int32_t>> fed_;
};

}  // namespace treadle
