#include "train/optimizer.h"

#include <charconv>

#include "base/settings.h"

namespace treadle {
namespace {

// How the names of the moments begin.
constexpr std::array kMoments = {"exp_avg/", "exp_avg_sq/"};

int64_t read_count(const TensorFiles& files, const std::string& key, const Path& file) {
  const auto found = files.metadata.find(key);
  const std::string text = found == files.metadata.end() ? "" : found->second;
  int64_t count = -1;
  std::from_chars(text.data(), text.data() + text.size(), count);
  if (count < 0) throw InputError("{} is damaged: it does not give its {}", file.string(), key);
  return count;
}

}  // namespace

Optimizer::Optimizer(std::shared_ptr<Model> model, const OptimizerOptions& options)
    : model_(std::move(model)), options_(options) {
  for (double beta : {options.beta1, options.beta2}) {
    require_setting(beta >= 0 && beta < 1, "betas", beta, "at least 0 and below 1");
  }
  require_positive("eps", options.eps);
  require_not_negative("weight_decay", options.weight_decay);
  require_not_negative("max_grad_norm", options.max_grad_norm);
  if (model_->definition().has_packed_weights() && model_->definition().adapters.empty())
    throw InputError("model.quantize freezes the weights, so training needs model.lora");

  const RankPlacement& placement = model_->placement();
  std::vector<std::pair<std::string, Shape>> parts, shares;
  double bytes = 0;
  for (const ParameterSpec& parameter : model_->definition().parameters) {
    if (!placement.partition.holds(parameter.name, placement.rank)) continue;
    const Tensor& weight = model_->weights().at(parameter.name);
    bytes += static_cast<double>(weight.nbytes());
    if (!parameter.is_trainable()) continue;
    const int64_t share = placement.partition.share(parameter, placement.rank).size();
    bytes += static_cast<double>(weight.numel()) * sizeof(float);
    state_bytes_ += share * dtype_bytes(DType::f32) * (parameter.dtype == DType::f32 ? 2 : 3);
    trained_.push_back(&parameter);
    parts.emplace_back(parameter.name, weight.sizes().vec());
    shares.emplace_back(parameter.name, Shape{share});
  }
  require_memory(bytes + state_bytes_, "the weights with their gradients and optimizer state",
                 model_->device());
  model_->keep_masters();
  gradients_ = allocate_flat(parts, DType::f32, model_->device());
  shares_ = shares_of(model_->definition(), placement, gradients_);
  exp_avg_ = allocate_flat(shares, DType::f32, model_->device());
  exp_avg_sq_ = allocate_flat(shares, DType::f32, model_->device());
}

void Optimizer::zero_gradients() const {
  for (const auto& [name, gradient] : gradients_) gradient.zero_();
}

double Optimizer::gradient_norm() const {
  const RankPlacement& placement = model_->placement();
  std::vector<Tensor> own;
  for (const ParameterSpec* parameter : trained_) {
    if (!placement.partition.answers_for(*parameter, placement.rank)) continue;
    own.push_back(shares_.at(parameter->name));
  }
  const double squares = model_->backend().sum_of_squares(own);
  return std::sqrt(
      placement.reduce(at::full({1}, squares, at::kDouble), "summing the gradient's norm")
          .item<double>());
}

void Optimizer::step(double lr, double scale, double norm) {
  constexpr double kNormFloor = 1e-6;  // As in torch's clip_grad_norm_.
  if (options_.max_grad_norm > 0) {
    scale *= std::min(1.0, options_.max_grad_norm / (norm + kNormFloor));
  }
  cpu::AdamWStep step{lr, options_.beta1, options_.beta2, options_.eps, 0, scale, ++updates_};
  const RankPlacement& placement = model_->placement();
  for (const ParameterSpec* parameter : trained_) {
    const std::string& name = parameter->name;
    const Tensor& master = model_->masters().at(name);
    const Tensor& weight = model_->shares().at(name);
    step.weight_decay =
        options_.decay_vectors || parameter->shape.size() > 1 ? options_.weight_decay : 0;
    model_->backend().adamw(step, master, parameter->dtype == DType::f32 ? master : weight,
                            shares_.at(name), exp_avg_.at(name), exp_avg_sq_.at(name));
    if (placement.partition.holds_only_share(*parameter)) continue;
    const Interval share = placement.partition.share(*parameter, placement.rank);
    const Tensor gradient = gradients_.at(name).flatten();
    gradient.slice(0, 0, share.begin).zero_();
    gradient.slice(0, share.end).zero_();
  }
  ++model_->version;
  ++model_->revision;
}

std::vector<const StoredTensor*> Optimizer::trained_tensors() const {
  const ModelDefinition& model = model_->definition();
  std::set<std::string> names;
  for (const ParameterSpec& parameter : model.parameters) {
    if (parameter.is_trainable()) names.insert(parameter.name);
  }
  std::vector<const StoredTensor*> tensors;
  for (const StoredTensor& stored :
       model.adapters.empty() ? model.tensors : model.adapter_tensors) {
    if (names.contains(stored.pieces[0].parameter)) tensors.push_back(&stored);
  }
  return tensors;
}

void Optimizer::save(const Path& file) const {
  collect(
      model_->definition(), model_->placement(), {&exp_avg_, &exp_avg_sq_},
      [&](const auto& readers) {
        std::vector<PendingTensor> tensors;
        for (const StoredTensor* stored : trained_tensors()) {
          for (size_t i = 0; i < kMoments.size(); ++i) {
            tensors.push_back({kMoments[i] + stored->name, at::kFloat, stored->shape,
                               [stored, &read = readers[i]] { return assemble(*stored, read); }});
          }
        }
        write_safetensors(file, std::move(tensors),
                          {{"updates", std::to_string(updates_)},
                           {"weight_version", std::to_string(model_->version)}});
      });
}

void Optimizer::load(const Path& file) {
  const TensorFiles files = open_safetensors(file);
  for (size_t i = 0; i < kMoments.size(); ++i) {
    const Slices own(model_->definition(), model_->placement(), Extent::share,
                     i == 0 ? exp_avg_ : exp_avg_sq_);
    for (const StoredTensor* stored : trained_tensors()) {
      distribute(*stored, files.find(kMoments[i] + stored->name, stored->shape, file), {&own, 1});
    }
  }
  updates_ = read_count(files, "updates", file);
  model_->version = read_count(files, "weight_version", file);
}

}  // namespace treadle
