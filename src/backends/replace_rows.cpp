#include "backends/replace_rows.h"

#include "backends/backend.h"

namespace treadle {
namespace {

// The ids that are not -1, and their places among all. A float holds any id exactly.
std::pair<Tensor, Tensor> own_ids_and_places(const std::vector<int32_t>& ids, Device device) {
  std::vector<float> own, places;
  for (size_t i = 0; i < ids.size(); ++i) {
    if (ids[i] < 0) continue;
    own.push_back(static_cast<float>(ids[i]));
    places.push_back(static_cast<float>(i));
  }
  return {device_constant(own, device).to(at::kLong),
          device_constant(places, device).to(at::kLong)};
}

void forward(const KernelCall& c) {
  replace_rows(c.op<ops::ReplaceRows>(), c.output(0).copy_(c.in[0]), c.in[1]);
}

void backward(const KernelCall& c) {
  const auto [ids, places] = own_ids_and_places(c.op<ops::ReplaceRowsGrad>().ids, c.device());
  const Tensor& rows = c.output(0).zero_();
  rows.index_copy_(0, places, c.in[0].index_select(0, ids).type_as(rows));
}

}  // namespace

void replace_rows(const ops::ReplaceRows& op, const Tensor& table, const Tensor& rows) {
  const auto [ids, places] = own_ids_and_places(op.ids, table.device());
  table.index_copy_(0, ids, rows.index_select(0, places).type_as(table));
}

void add_replace_rows_kernels(KernelTable& table) {
  table["replace_rows"] = invariant(forward);
  table["replace_rows_grad"] = invariant(backward);
}

}  // namespace treadle
