// The reference kernels, for activations in bf16.

#include <set>

#include "backends/aten/products.h"
#include "backends/backend.h"

namespace treadle {
namespace {

// Their references move data, round once, are widened by an fp32 operand, or only call other
// kernels.
const std::set<std::string_view> kTakeAnyDtype = {"add",
                                                  "cache_write",
                                                  "combine",
                                                  "concat",
                                                  "fill",
                                                  "gather",
                                                  "join_columns",
                                                  "keys",
                                                  "on_first_rank",
                                                  "place_rows",
                                                  "resize",
                                                  "rope",
                                                  "scale",
                                                  "split",
                                                  "stop_gradient",
                                                  "take_rows",
                                                  "view",
                                                  "linears",
                                                  "linear_add",
                                                  "linear_input_grad_add",
                                                  "repeat_heads",
                                                  "sum_heads",
                                                  "add_norm",
                                                  "gated_halves",
                                                  "gated_halves_grad",
                                                  "norm_grad_add",
                                                  "rope_cache_write",
                                                  "multiply",
                                                  "grouped_bias",
                                                  "unpack",
                                                  "replace_rows",
                                                  "replace_rows_grad"};

}  // namespace

void run_widened_reference(const KernelCall& c) {
  static const Backend& reference = Backend::named("reference");
  std::vector<Tensor> in;
  in.reserve(c.in.size());
  for (const Tensor& x : c.in) in.push_back(aten::widened(x));
  std::vector<OutputSlot> out(c.out.begin(), c.out.end());
  for (OutputSlot& slot : out) {
    if (slot.dtype == at::kBFloat16) slot = {slot.shape, at::kFloat, slot.wanted};
  }
  reference.find(c.base_op.name())({c.base_op, c.backend, c.arena, c.layout, in, out, c.cache});

  for (size_t i = 0; i < out.size(); ++i) {
    const Tensor& result = out[i].tensor;
    Tensor& given = c.out[i].tensor;
    if (!result.defined() || result.is_same(given)) continue;
    given = given.defined() ? given.copy_(result) : result.to(c.out[i].dtype);
  }
}

void widen_reference_kernels(KernelTable& table) {
  for (auto& [op, kernel] : table) {
    if (!kTakeAnyDtype.contains(op)) kernel = run_widened_reference;
  }
}

}  // namespace treadle
