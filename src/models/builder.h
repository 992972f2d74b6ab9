// The words that model files are written in.
#pragma once

#include <string>

#include "models/definition.h"
#include "models/rope.h"
#include "ops/attention.h"
#include "ops/elementwise.h"

namespace treadle {

// A method that takes a module's name declares its parameters, `<name>.weight` and `<name>.bias`.
class ModelBuilder {
 public:
  // `config` is that of the text model.
  ModelBuilder(ModelDefinition& model, const Config& config, const ModelOptions& options);

  ModelDefinition& model;
  const Config& config;
  const ModelOptions& options;
  const AuxiliaryOptions& auxiliary;
  const bool wants_prediction_layer;
  const DType activation_dtype;
  Graph& graph;
  // The batch, as MicroBatch describes it.
  Value tokens, positions, next_tokens, multiplicity, member_rows, member_sequences;
  // Holds for the parameters that are declared from now on.
  bool trainable = true;
  DType matrix_dtype;
  bool norms_add_one = false;  // Whether an RMS norm multiplies by 1 + weight.

  // The config's initializer_range.
  double init_stddev() const { return init_stddev_; }
  int64_t width(Value value) const { return graph.type(value).width(); }
  int64_t num_layers(const std::string& key, int64_t fallback) const;
  ops::Nonlinearity nonlinearity(const std::string& key, const std::string& fallback) const;

  // A parameter that checkpoints hold under the same name and shape.
  Value parameter(const std::string& name, const Shape& shape, Init init,
                  ShardSpec shard_spec = {});
  // A parameter for which the caller adds to `model.tensors`.
  Value unmapped_parameter(const std::string& name, const Shape& shape, Init init,
                           ShardSpec shard_spec = {});

  // A vector that no gradient reaches.
  Value buffer(const std::string& name, int64_t size, Init init = {});
  // The weight [out, in] of a linear layer, for the caller to use.
  Value matrix(const std::string& name, int64_t out, int64_t in, ShardSpec shard_spec = {});

  Value linear(const std::string& name, Value x, int64_t out, bool bias = false,
               ShardSpec shard_spec = {});
  // A linear layer whose outputs are several results side by side, each divided by tp on its own.
  struct Output {
    int64_t width = 0;
    ShardSpec shard_spec = ShardSpec::outputs();
  };
  Values fused_linear(const std::string& name, Value x, const std::vector<Output>& outputs,
                      bool bias = false, ModuleKind kind = ModuleKind::linear,
                      std::optional<double> stddev = {});
  // One tensor of checkpoints, [the outputs' widths together, ...rest], as a parameter for each.
  Values split_parameter(const std::string& module, const std::string& ending,
                         const std::vector<Output>& outputs, const Shape& rest, Init init);
  // The module `name`, a depthwise causal convolution over the inputs side by side.
  Values short_conv(const std::string& name, const Values& inputs,
                    const std::vector<Output>& outputs, int64_t taps, bool bias = false);

  // `head_dim` norms each head alone.
  Value rms_norm(const std::string& name, Value x, double eps, int64_t head_dim = 0);
  // The same with a constant in place of the weight.
  Value plain_rms_norm(Value x, double eps, int64_t head_dim, double factor = 1);
  Value layer_norm(const std::string& name, Value x, double eps);
  Value add(Value a, Value b) { return graph.add(ops::Add(), {a, b}); }
  Value multiply(Value x, Value factor) { return graph.add(ops::Multiply(), {x, factor}); }
  Value scale(Value x, double factor) { return graph.add(ops::Scale(factor), {x}); }
  // f(x) * up, or without `up` f(x).
  Value activate(ops::Nonlinearity f, Value x, Value up = {});
  // Causal attention over the forest, or over the cache when decoding.
  Value attention(const ops::Attention& op, Value q, Value k, Value v, Value sinks = {});

  // The op that makes a table for ops::Rope, from `rope`, a section of the config.
  ops::RopeTable rope_op(const Config& rope, int64_t head_dim, const RopeDefaults& defaults);
  // The table itself, where all layers have the same.
  Value rope_table(int64_t head_dim, RopeDefaults defaults);

  // Declares the token embedding and returns the embedded tokens.
  Value embed(const std::string& name, int64_t vocab_size, int64_t hidden, int64_t padding_id = -1);
  Value embed_again(Value ids);
  // Lets a checkpoint hold a copy of the embedding, or of the head, under `name`.
  void allow_copy(const std::string& name, bool of_head);
  // Ends the decoder layers, whose last one is the current scope; the final norm comes next.
  void end_layers();
  // Ends the model with the head `lm_head`, which is the embedding if `tied`.
  void finish(Value hidden, bool tied);

 private:
  Value constant(int64_t size, double value);

  double init_stddev_;
  std::map<std::pair<int64_t, double>, Value> constants_;
  Value embedding_;
  int64_t padding_id_ = -1;
  std::string head_name_;
};

}  // namespace treadle
