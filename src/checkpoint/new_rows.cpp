#include "checkpoint/new_rows.h"

#include <algorithm>

namespace treadle {
namespace {

// The last is the copy of the head in a prediction layer.
constexpr std::string_view kTables[] = {"embed_tokens.weight", "wte.weight", "lm_head.weight",
                                        "shared_head.head.weight"};

Tensor with_new_rows(const FileTensor& stored, const NewRows& rows, int64_t vocab_size) {
  const Tensor old = stored.read();
  Tensor table = old.new_zeros({vocab_size, old.size(1)});
  table.slice(0, 0, old.size(0)).copy_(old.slice(0, 0, vocab_size));
  for (auto [id, spelling] : rows) {
    std::erase_if(spelling, [&](int32_t each) { return each < 0 || each >= old.size(0); });
    if (spelling.empty() || id < 0 || id >= vocab_size) continue;
    table[id].copy_(old.index_select(0, to_tensor(spelling)).to(at::kDouble).mean(0));
  }
  return table;
}

}  // namespace

void add_new_rows(TensorFiles& files, const NewRows& rows, int64_t vocab_size) {
  for (auto& [name, tensor] : files.tensors) {
    const auto ends_name = [&name = name](std::string_view end) { return name.ends_with(end); };
    if (tensor.shape.size() != 2 || std::ranges::none_of(kTables, ends_name)) continue;
    tensor = {.dtype = tensor.dtype,
              .shape = {vocab_size, tensor.shape[1]},
              .file = tensor.file,
              .decode = [=, stored = tensor] { return with_new_rows(stored, rows, vocab_size); }};
  }
}

}  // namespace treadle
