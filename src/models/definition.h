// A model as the engine sees it: a graph, its parameters, and their names in a checkpoint.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "graph/shard_spec.h"
#include "models/config.h"

namespace treadle {

// A random start: mean + stddev * N(0, 1), with one row at zero if `zero_row` names it.
struct Init {
  double mean = 0;
  double stddev = 0;
  int64_t zero_row = -1;
};

enum class Role {
  trained,
  frozen,
  adapter,  // Trained, and stored apart from the model.
  buffer,   // Changed by a rule of its own, and always fp32.
};

// How the name of a router's correction bias ends.
inline constexpr std::string_view kRouterBias = "e_score_correction_bias";

struct ParameterSpec {
  std::string name;
  Shape shape;
  DType dtype = DType::f32;
  Init init;
  Role role = Role::trained;
  ShardSpec shard_spec;

  bool is_trainable() const { return role == Role::trained || role == Role::adapter; }
};

// A run of a parameter's elements.
struct Piece {
  std::string parameter;
  int64_t offset = 0;
  int64_t count = 0;
};

// A tensor in a checkpoint. Its elements are the pieces one
// after another. This one map serves loading, export and the optimizer's state.
struct StoredTensor {
  std::string name;
  Shape shape;
  std::vector<Piece> pieces;
  // If not 0, the pieces make a matrix of so many rows, and its transpose is what is stored.
  int64_t transposed_rows = 0;
  // If set, the pieces make a stack of matrices, and each one's transpose is what is stored.
  bool swaps_last_dims = false;
};

// Where the names of some tensors begin with `ours`, a checkpoint may have `theirs` instead.
struct Renaming {
  std::string ours, theirs;
};

enum class ModuleKind { linear, transposed, experts, router };

// A part of the model that can take an adapter, under its name in transformers.
struct Module {
  std::string name;
  std::vector<std::string>
      weights;  // Parameters with the same input, whose outputs lie side by side.
  ModuleKind kind = ModuleKind::linear;
  bool trainable = true;
};

struct Adapter {
  Module module;
  int64_t rank = 0;
  double alpha = 0;

  double scale() const { return alpha / static_cast<double>(rank); }
};

// A tensor of which the adapters hold a trained copy, whole or of some rows.
struct SavedTensor {
  StoredTensor stored;
  std::vector<int32_t> rows;  // None stands for all.
};

// What training does beside its main loss. At 0 a part is left as it is.
struct AuxiliaryOptions {
  double mtp_loss_weight = 0;
  double indexer_loss_weight = 0;
  bool dense_indexer_loss = false;  // Over every key that a token sees, not only those selected.
  double balance_loss_weight = 0;
  double router_bias_rate = 0;
};

// Which weights are held packed, and so are frozen.
enum class Quantize {
  none,
  as_stored,  // Those that the checkpoint has packed.
  nf4,        // Those, and unless any of them is nf4, the other linear layers and experts too.
};

struct ModelOptions {
  // Of the weight matrices. Vectors are fp32.
  DType matrix_dtype = DType::f32;
  AuxiliaryOptions auxiliary;
  // Builds the multi-token prediction layer even though its loss has no weight.
  bool with_prediction_layer = false;
  bool train_per_layer_embeddings = false;
  // Of activations, their gradients and the KV cache. See ops::wide for what stays fp32.
  DType activation_dtype = DType::f32;
  Quantize quantize = Quantize::none;
  bool products_read_packed = true;  // If not, a matrix is unpacked for each use.
};

struct ModelDefinition {
  Config config;  // The whole file. In a multimodal model, the graph is that of its text_config.
  bool is_multimodal = false;
  std::string model_type;
  std::string architecture;  // The class that transformers loads it into.
  int64_t vocab_size = 0;
  std::optional<int64_t> position_limit;
  // What training does differently from what the config says, for the user to read.
  std::vector<std::string> training_notes;

  // From the inputs "tokens" and "positions" to `hidden` [tokens, D], which `head` [V, D] turns
  // into logits. It has no results yet.
  Graph graph;
  Value hidden;
  Value head;
  std::string embedding;  // The parameter's name.
  double logit_cap = 0;   // If not 0, see ops::SoftCap.
  bool has_per_layer_embeddings = false;

  // What `auxiliary` asks for. Graphs that do not train drop these as dead nodes.
  AuxiliaryOptions auxiliary;
  Value second_hidden;  // Predicts the token after next.
  Values indexer_losses;
  Values balance_losses;
  std::map<std::string, Value> expert_counts;  // By the name of the router's bias.

  std::vector<ParameterSpec> parameters;
  std::vector<Module> modules;
  // What a new checkpoint holds: each element of each parameter, once.
  std::vector<StoredTensor> tensors;
  // Other spellings that a checkpoint may use.
  std::vector<StoredTensor> alternatives;
  std::vector<Renaming> renamings;

  int num_layers = 0;  // Without the one for multi-token prediction, whose index this is.

  // Set by add_adapters. `hidden` and `head` hold for the graph without adapters too.
  std::vector<Adapter> adapters;
  std::vector<SavedTensor> saved;
  std::vector<StoredTensor> adapter_tensors;  // Each adapter's two factors in turn, then `saved`.
  std::optional<Graph> base_graph;

  const ParameterSpec& parameter(const std::string& name) const;
  // Those of its weights together, or of each expert's.
  int64_t outputs_of(const Module& module) const;
  // Without buffers and adapters.
  int64_t num_parameters() const;
  int64_t num_trainable() const;
  bool has_packed_weights() const;
  bool has_saved_rows() const;
  // Whether training covers every token, and not only those that a target depends on.
  bool has_auxiliary_parts() const;
};

// The dtype that the config says its weights are stored in, or nothing.
std::string stored_dtype(const Config& config);

// The rows and columns of a block that shares a scale in an FP8 checkpoint, or nothing if a whole
// matrix does. Throws InputError on any quantisation but that, MXFP4 and bitsandbytes' 4 bits.
Shape fp8_block(const Config& config);

// Builds the definition without allocating a weight. Throws InputError, naming the key, on an
// unknown architecture or on a setting that changes the maths and is not supported.
ModelDefinition define_model(const Config& config, const ModelOptions& options = {});

}  // namespace treadle
