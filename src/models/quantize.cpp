#include "models/quantize.h"

#include <algorithm>

#include "ops/experts.h"
#include "ops/linear.h"
#include "ops/sources.h"
#include "ops/unpack.h"

namespace treadle {
namespace {

StoredFormats choose_formats(const ModelDefinition& model, Quantize quantize,
                             const StoredFormats& stored) {
  // Whoever quantised a checkpoint has chosen which layers to spare.
  const bool packs_all =
      quantize == Quantize::nf4 &&
      std::ranges::none_of(stored, [](const auto& entry) { return entry.second == DType::nf4; });
  StoredFormats formats;
  for (const Module& module : model.modules) {
    for (const std::string& weight : module.weights) {
      if (stored.contains(weight)) {
        formats[weight] = stored.at(weight);
      } else if (packs_all && module.kind != ModuleKind::router) {
        formats[weight] = DType::nf4;
      }
    }
  }
  return formats;
}

void pack_graph(Graph& graph, const StoredFormats& formats, const ModelOptions& options) {
  Values packed(graph.num_values());
  for (Node& node : graph.take_nodes()) {
    graph.scope = node.scope;
    if (const auto* op = node.as<ops::Parameter>(); op && formats.contains(op->key)) {
      packed[node.outputs[0].id] = graph.add(
          ops::Parameter(op->key, op->type.with_dtype(formats.at(op->key)), false, op->shard_spec));
      continue;
    }
    const bool reads_packed =
        options.products_read_packed && (node.as<ops::Linear>() || node.as<ops::GroupedLinear>());
    for (Value& input : node.inputs) {
      const Value own = packed[input.id];
      if (own) input = reads_packed ? own : graph.add(ops::Unpack(options.activation_dtype), {own});
    }
    graph.put_back(std::move(node));
  }
  graph.scope = {};
  graph.verify();
}

}  // namespace

StoredFormats stated_formats(const ModelDefinition& model) {
  const Config quantization = model.config.section("quantization_config");
  const bool is_mxfp4 = quantization.text("quant_method", "") == "mxfp4";
  const bool is_nf4 = quantization.flag("load_in_4bit", false) &&
                      quantization.text("bnb_4bit_quant_type", "") == "nf4";
  const std::vector<std::string> spared = quantization.texts("llm_int8_skip_modules");
  StoredFormats formats;
  for (const Module& module : model.modules) {
    const bool is_spared = std::ranges::any_of(spared, [&](const std::string& name) {
      return ("." + module.name + ".").find("." + name + ".") != std::string::npos;
    });
    for (const std::string& weight : module.weights) {
      if (is_mxfp4 && module.kind == ModuleKind::experts) formats[weight] = DType::mxfp4;
      if (is_nf4 && module.kind != ModuleKind::router && !is_spared) formats[weight] = DType::nf4;
    }
  }
  return formats;
}

void pack_weights(ModelDefinition& model, const ModelOptions& options,
                  const StoredFormats& stored) {
  if (options.quantize == Quantize::none) return;
  const StoredFormats formats = choose_formats(model, options.quantize, stored);
  for (ParameterSpec& parameter : model.parameters) {
    if (!formats.contains(parameter.name)) continue;
    parameter.dtype = formats.at(parameter.name);
    parameter.role = Role::frozen;
  }
  pack_graph(model.graph, formats, options);
  if (model.base_graph) pack_graph(*model.base_graph, formats, options);
}

}  // namespace treadle
