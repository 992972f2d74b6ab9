#include "checkpoint/twin_rows.h"

#include "models/heads.h"

namespace treadle {
namespace {

// As a share of the distance between two typical rows.
constexpr double kTwinDistance = 0.05;
constexpr int64_t kRowsAtOnce = 4096;

}  // namespace

std::vector<int64_t> count_twin_rows(const Path& folder, const Config& config,
                                     std::span<const int32_t> tokens) {
  if (tokens.empty()) return {};
  const ModelSource source(folder, config, {});
  const ParameterSpec& spec = head_parameter(source.definition);
  const Tensor head = source.layout.reader(source.files)({spec.name, 0, element_count(spec.shape)})
                          .view(spec.shape);
  const Tensor own =
      head.index_select(0, to_tensor(std::vector(tokens.begin(), tokens.end()))).to(at::kFloat);

  const int64_t step = std::max<int64_t>(1, head.size(0) / kRowsAtOnce);
  const Tensor typical = head.slice(0, 0, head.size(0), step).to(at::kFloat);
  const double bound = kTwinDistance * kTwinDistance * 2 * typical.var(0).sum().item<double>();
  const Tensor counts = at::zeros({own.size(0)}, at::kLong);
  for (const Tensor& part : head.split(kRowsAtOnce)) {
    const Tensor rows = part.to(at::kFloat);
    const Tensor squares = rows.square().sum(1) + own.square().sum(1, true) - 2 * own.mm(rows.t());
    counts.add_(squares.le(bound).sum(1));
  }
  const std::span<int64_t> others = elements<int64_t>(counts.sub_(1).clamp_min_(0));
  return {others.begin(), others.end()};
}

}  // namespace treadle
