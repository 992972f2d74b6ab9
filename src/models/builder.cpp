#include "models/builder.h"

#include "base/error.h"
#include "models/rope.h"
#include "ops/attention.h"
#include "ops/norm.h"
#include "ops/sources.h"

namespace treadle {

ModelBuilder::ModelBuilder(ModelDefinition& model, const ModelOptions& options)
    : model(model),
      config(model.config),
      auxiliary(model.auxiliary),
      wants_prediction_layer(options.with_prediction_layer || auxiliary.mtp_loss_weight > 0),
      activation_dtype(options.activation_dtype),
      graph(model.graph),
      matrix_dtype_(options.matrix_dtype),
      init_stddev_(config.number("initializer_range", 0.02)) {
  graph.scope.layer = Scope::kEmbedding;
  const Type per_token(DType::i32, {Dim::symbol(symbols::kTokens)});
  tokens = graph.add(ops::Input(inputs::kTokens, per_token));
  positions = graph.add(ops::Input(inputs::kPositions, per_token));
  next_tokens = graph.add(ops::Input(inputs::kNextTokens, per_token));
  multiplicity = graph.add(ops::Input(inputs::kMultiplicity, per_token.with_dtype(DType::f32)));
  const Type per_member(DType::i32, {Dim::symbol(symbols::kMembers)});
  member_rows = graph.add(ops::Input(inputs::kMemberRows, per_member));
  member_sequences = graph.add(ops::Input(inputs::kMemberSequences, per_member));
}

int64_t ModelBuilder::num_layers(const std::string& key, int64_t fallback) const {
  constexpr int64_t kMaxLayers = 1024;
  return config.integer(key, fallback, 1, kMaxLayers);
}

ops::Nonlinearity ModelBuilder::nonlinearity(const std::string& key,
                                             const std::string& fallback) const {
  const std::string name = config.text(key, fallback);
  if (name == "silu" || name == "swish") return ops::Nonlinearity::silu;
  if (name == "gelu") return ops::Nonlinearity::gelu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh") return ops::Nonlinearity::gelu_tanh;
  if (name == "relu") return ops::Nonlinearity::relu;
  config.refuse(key, "only silu, gelu, gelu_new, gelu_pytorch_tanh and relu are supported");
}

Value ModelBuilder::unmapped_parameter(const std::string& name, const Shape& shape, Init init,
                                       ShardSpec shard_spec) {
  constexpr double kMaxElements = 1e12;
  double elements = 1;
  for (int64_t size : shape) elements *= static_cast<double>(size);
  if (elements > kMaxElements) {
    throw InputError("the model's config makes {} {}, above the limit of {:g} elements", name,
                     to_string(shape), kMaxElements);
  }
  const DType dtype = shape.size() > 1 ? matrix_dtype_ : DType::f32;
  model.parameters.push_back(
      {name, shape, dtype, init, trainable ? Role::trained : Role::frozen, shard_spec});
  return graph.add(
      ops::Parameter(name, Type(dtype, {shape.begin(), shape.end()}), trainable, shard_spec));
}

Value ModelBuilder::parameter(const std::string& name, const Shape& shape, Init init,
                              ShardSpec shard_spec) {
  const Value value = unmapped_parameter(name, shape, init, shard_spec);
  model.tensors.push_back({name, shape, {{name, 0, element_count(shape)}}});
  return value;
}

Value ModelBuilder::buffer(const std::string& name, int64_t size) {
  const bool before = std::exchange(trainable, false);
  const Value value = parameter(name, {size}, {});
  model.parameters.back().role = Role::buffer;
  trainable = before;
  return value;
}

Value ModelBuilder::matrix(const std::string& name, int64_t out, int64_t in, ShardSpec shard_spec) {
  model.modules.push_back({name, {name + ".weight"}, ModuleKind::linear, trainable});
  return parameter(name + ".weight", {out, in}, {.stddev = init_stddev_}, shard_spec);
}

Value ModelBuilder::rope_table(int64_t width, int64_t default_max_positions) {
  const int64_t max_positions =
      config.integer("max_position_embeddings", default_max_positions, 1, INT32_MAX);
  return graph.add(read_rope_table(config, width, max_positions), {positions});
}

Value ModelBuilder::linear(const std::string& name, Value x, int64_t out, bool bias,
                           ShardSpec shard_spec) {
  Values in = {x, matrix(name, out, width(x), shard_spec)};
  if (bias)
    in.push_back(parameter(name + ".bias", {out}, {}, shard_spec.only(ShardSpec::Side::outputs)));
  return graph.add(ops::Linear(), in);
}

Value ModelBuilder::rms_norm(const std::string& name, Value x, double eps, int64_t head_dim) {
  const Value weight = parameter(name + ".weight", {head_dim ? head_dim : width(x)}, {.mean = 1});
  return graph.add(ops::Norm(eps, /*centered=*/false), {x, weight});
}

Value ModelBuilder::layer_norm(const std::string& name, Value x, double eps) {
  const Value weight = parameter(name + ".weight", {width(x)}, {.mean = 1});
  const Value bias = parameter(name + ".bias", {width(x)}, {});
  return graph.add(ops::Norm(eps, /*centered=*/true), {x, weight, bias});
}

Value ModelBuilder::attention(Value q, Value k, Value v, int64_t head_dim, double scale) {
  return graph.add(ops::Attention(head_dim, scale),
                   {q, graph.add(ops::Keys(), {k}), graph.add(ops::Keys(), {v})});
}

Value ModelBuilder::embed(const std::string& name, int64_t vocab_size, int64_t hidden,
                          int64_t padding_id) {
  model.vocab_size = vocab_size;
  embedding_name_ = name + ".weight";
  embedding_ = parameter(embedding_name_, {vocab_size, hidden},
                         {.stddev = init_stddev_, .zero_row = padding_id}, ShardSpec::outputs());
  padding_id_ = padding_id;
  return embed_again(tokens);
}

Value ModelBuilder::embed_again(Value ids) {
  return graph.add(ops::Gather::embedding(activation_dtype, padding_id_), {embedding_, ids});
}

void ModelBuilder::allow_copy(const std::string& name, bool of_head) {
  const Shape shape = {model.vocab_size, width(embedding_)};
  model.alternatives.push_back(
      {name, shape, {{of_head ? head_name_ : embedding_name_, 0, element_count(shape)}}});
}

void ModelBuilder::end_layers() {
  model.num_layers = std::exchange(graph.scope.layer, Scope::kFinalNorm) + 1;
}

void ModelBuilder::finish(Value hidden, bool tied) {
  graph.scope.layer = Scope::kHead;
  const std::string name = "lm_head.weight";
  model.hidden = hidden;
  model.head = tied ? embedding_
                    : parameter(name, {model.vocab_size, width(hidden)}, {.stddev = init_stddev_},
                                ShardSpec::outputs());
  head_name_ = tied ? embedding_name_ : name;
  if (tied) allow_copy(name, /*of_head=*/true);
}

}  // namespace treadle
