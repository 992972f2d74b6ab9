#include "models/builder.h"

#include "base/error.h"
#include "ops/norm.h"
#include "ops/recurrent.h"
#include "ops/sources.h"

namespace treadle {

ModelBuilder::ModelBuilder(ModelDefinition& model, const Config& config,
                           const ModelOptions& options)
    : model(model),
      config(config),
      options(options),
      auxiliary(model.auxiliary),
      wants_prediction_layer(options.with_prediction_layer || auxiliary.mtp_loss_weight > 0),
      activation_dtype(options.activation_dtype),
      graph(model.graph),
      matrix_dtype(options.matrix_dtype),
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
  const DType dtype = shape.size() > 1 ? matrix_dtype : DType::f32;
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

Value ModelBuilder::buffer(const std::string& name, int64_t size, Init init) {
  const bool before = std::exchange(trainable, false);
  const Value value = parameter(name, {size}, init);
  model.parameters.back().role = Role::buffer;
  trainable = before;
  return value;
}

Value ModelBuilder::matrix(const std::string& name, int64_t out, int64_t in, ShardSpec shard_spec) {
  model.modules.push_back({name, {name + ".weight"}, ModuleKind::linear, trainable});
  return parameter(name + ".weight", {out, in}, {.stddev = init_stddev_}, shard_spec);
}

ops::RopeTable ModelBuilder::rope_op(const Config& rope, int64_t head_dim,
                                     const RopeDefaults& defaults) {
  RopeSettings settings = read_rope(config, rope, head_dim, defaults);
  if (settings.position_limit) model.position_limit = settings.position_limit;
  return std::move(settings.table);
}

Value ModelBuilder::rope_table(int64_t head_dim, RopeDefaults defaults) {
  defaults.theta = config.positive("rope_theta", defaults.theta);
  return graph.add(rope_op(rope_section(config, defaults.section), head_dim, defaults),
                   {positions});
}

Value ModelBuilder::linear(const std::string& name, Value x, int64_t out, bool bias,
                           ShardSpec shard_spec) {
  Values in = {x, matrix(name, out, width(x), shard_spec)};
  if (bias)
    in.push_back(parameter(name + ".bias", {out}, {}, shard_spec.only(ShardSpec::Side::outputs)));
  return graph.add(ops::Linear(), in);
}

Values ModelBuilder::split_parameter(const std::string& module, const std::string& ending,
                                     const std::vector<Output>& outputs, const Shape& rest,
                                     Init init) {
  StoredTensor stored{module + ending, {0}, {}};
  stored.shape.insert(stored.shape.end(), rest.begin(), rest.end());
  Values parts;
  for (const auto& [out, shard_spec] : outputs) {
    const std::string name =
        outputs.size() == 1 ? stored.name : fmt::format("{}.{}{}", module, parts.size(), ending);
    const int64_t in = element_count(rest);
    parts.push_back(rest.empty() ? unmapped_parameter(name, {out}, init,
                                                      shard_spec.only(ShardSpec::Side::outputs))
                                 : unmapped_parameter(name, {out, in}, init, shard_spec));
    stored.pieces.push_back({name, 0, out * in});
    stored.shape[0] += out;
  }
  model.tensors.push_back(std::move(stored));
  return parts;
}

Values ModelBuilder::fused_linear(const std::string& name, Value x,
                                  const std::vector<Output>& outputs, bool bias, ModuleKind kind,
                                  std::optional<double> stddev) {
  const Values weights = split_parameter(name, ".weight", outputs, {width(x)},
                                         {.stddev = stddev.value_or(init_stddev_)});
  StoredTensor& stored = model.tensors.back();
  if (kind == ModuleKind::transposed) {
    stored.transposed_rows = stored.shape[0];
    std::swap(stored.shape[0], stored.shape[1]);
  }
  Module& module = model.modules.emplace_back(Module{.name = name, .kind = kind});
  for (const Piece& piece : stored.pieces) module.weights.push_back(piece.parameter);
  const Values biases = bias ? split_parameter(name, ".bias", outputs, {}, {}) : Values();
  Values results;
  for (size_t i = 0; i < weights.size(); ++i) {
    results.push_back(
        graph.add(ops::Linear(), bias ? Values{x, weights[i], biases[i]} : Values{x, weights[i]}));
  }
  return results;
}

Values ModelBuilder::short_conv(const std::string& name, const Values& inputs,
                                const std::vector<Output>& outputs, int64_t taps, bool bias) {
  const Values weights =
      split_parameter(name, ".weight", outputs, {1, taps}, {.stddev = init_stddev_});
  const Values biases = bias ? split_parameter(name, ".bias", outputs, {}, {}) : Values();
  Values results;
  for (size_t i = 0; i < weights.size(); ++i) {
    results.push_back(graph.add(ops::ShortConv(), bias ? Values{inputs[i], weights[i], biases[i]}
                                                       : Values{inputs[i], weights[i]}));
  }
  return results;
}

Value ModelBuilder::constant(int64_t size, double value) {
  Value& known = constants_[{size, value}];
  if (!known) known = graph.add(ops::Fill(Type(DType::f32, {size}), value));
  return known;
}

Value ModelBuilder::rms_norm(const std::string& name, Value x, double eps, int64_t head_dim) {
  const int64_t size = head_dim ? head_dim : width(x);
  Value weight = parameter(name + ".weight", {size}, {.mean = norms_add_one ? 0.0 : 1.0});
  if (norms_add_one) weight = add(weight, constant(size, 1));
  return graph.add(ops::Norm(eps, /*centered=*/false), {x, weight});
}

Value ModelBuilder::plain_rms_norm(Value x, double eps, int64_t head_dim, double factor) {
  return graph.add(ops::Norm(eps, /*centered=*/false), {x, constant(head_dim, factor)});
}

Value ModelBuilder::layer_norm(const std::string& name, Value x, double eps) {
  const Value weight = parameter(name + ".weight", {width(x)}, {.mean = 1});
  const Value bias = parameter(name + ".bias", {width(x)}, {});
  return graph.add(ops::Norm(eps, /*centered=*/true), {x, weight, bias});
}

Value ModelBuilder::activate(ops::Nonlinearity f, Value x, Value up) {
  return graph.add(ops::Activation(f), up ? Values{x, up} : Values{x});
}

Value ModelBuilder::attention(const ops::Attention& op, Value q, Value k, Value v, Value sinks) {
  Values in = {q, graph.add(ops::Keys(op.window), {k}), graph.add(ops::Keys(op.window), {v})};
  if (sinks) in.push_back(sinks);
  return graph.add(op, in);
}

Value ModelBuilder::embed(const std::string& name, int64_t vocab_size, int64_t hidden,
                          int64_t padding_id) {
  model.vocab_size = vocab_size;
  model.embedding = name + ".weight";
  embedding_ = parameter(model.embedding, {vocab_size, hidden},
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
      {name, shape, {{of_head ? head_name_ : model.embedding, 0, element_count(shape)}}});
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
  head_name_ = tied ? model.embedding : name;
  if (tied) allow_copy(name, /*of_head=*/true);
}

}  // namespace treadle
