// The ends that turn a model's graph into one that scores or one that samples.
#pragma once

#include "models/definition.h"
#include "ops/head.h"

namespace treadle {

// The matrix that turns hidden states into logits.
const ParameterSpec& head_parameter(const ModelDefinition& model);

// An input with one element for each target.
Value add_target_input(Graph& graph, const std::string& name, DType dtype = DType::f32,
                       const std::string& prefix = "");

// For each target, the hidden state from which it is predicted.
Value add_target_states(Graph& graph, const ModelDefinition& model, DType dtype);

// Gives a head op the model's cap, and chunks that suit its activations.
void fit_head(ops::HeadBase& op, const ModelDefinition& model);

// The log-probabilities of the targets whose inputs and symbols begin with `prefix`.
Value add_logprobs(Graph& graph, const ModelDefinition& model, Value hidden, double temperature,
                   const std::string& prefix = "");
// For each target of those `logprobs`, 1 if it is the likeliest token and else 0.
Value add_hits(Graph& graph, const ModelDefinition& model, Value logprobs);

// Appends the log-prob head to a copy of the model's graph; its result is "logprobs".
Graph scoring_graph(const ModelDefinition& model, double temperature, bool with_adapters = true);

// Its result "states" has add_target_states in fp32: a teacher's side of distillation.
Graph teaching_graph(const ModelDefinition& model);

// Appends sampling, with the inputs "uniforms" and "rules"; its results are "tokens", "logprobs"
// and "entropy", and with `top_tokens` "top_ids" and "top_margins".
Graph sampling_graph(const ModelDefinition& model, int64_t top_tokens = 0);

}  // namespace treadle
