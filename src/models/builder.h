// The words that model files are written in.
#pragma once

#include <string>

#include "models/definition.h"
#include "ops/elementwise.h"

namespace treadle {

// A method that takes a module's name declares its parameters, `<name>.weight` and `<name>.bias`.
class ModelBuilder {
 public:
  ModelBuilder(ModelDefinition& model, const ModelOptions& options);

  ModelDefinition& model;
  const Config& config;
  const AuxiliaryOptions& auxiliary;
  const bool wants_prediction_layer;
  const DType activation_dtype;
  Graph& graph;
  // The batch, as MicroBatch describes it.
  Value tokens, positions, next_tokens, multiplicity, member_rows, member_sequences;
  // Holds for the parameters that are declared from now on.
  bool trainable = true;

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

  // A vector of zeros that no gradient reaches.
  Value buffer(const std::string& name, int64_t size);
  // The weight [out, in] of a linear layer, for the caller to use.
  Value matrix(const std::string& name, int64_t out, int64_t in, ShardSpec shard_spec = {});

  Value linear(const std::string& name, Value x, int64_t out, bool bias = false,
               ShardSpec shard_spec = {});
  // `head_dim` norms each head alone.
  Value rms_norm(const std::string& name, Value x, double eps, int64_t head_dim = 0);
  Value layer_norm(const std::string& name, Value x, double eps);
  Value add(Value a, Value b) { return graph.add(ops::Add(), {a, b}); }
  // Causal attention over the forest, or over the cache when decoding.
  Value attention(Value q, Value k, Value v, int64_t head_dim, double scale);

  // The table for ops::Rope, from the config's rope settings.
  Value rope_table(int64_t width, int64_t default_max_positions);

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
  DType matrix_dtype_;
  double init_stddev_;
  Value embedding_;
  int64_t padding_id_ = -1;
  std::string embedding_name_;
  std::string head_name_;
};

}  // namespace treadle
