// The weights that train beside low-rank adapters: peft's modules_to_save and trainable tokens.
#pragma once

#include "models/definition.h"

namespace treadle {

// The parameter that holds the copy, or the rows.
inline std::string saved_name(const std::string& weight) { return weight + ".saved"; }

// The tensors of the `modules`, which are ends of names as in peft, and the `tokens`' rows of the
// embedding and the head. Throws InputError on a name that reaches no module.
std::vector<SavedTensor> choose_saved(const ModelDefinition& model,
                                      const std::vector<std::string>& modules,
                                      const std::vector<int32_t>& tokens);

// Makes a graph whose parameters are frozen read the copies, which add_adapters calls it for.
//
//   w = parameter{w}   =>   w = parameter{w.saved}
//   gather(w, ids)     =>   gather(replace_rows(w, parameter{w.saved}), ids)
void add_saved(ModelDefinition& model, std::vector<SavedTensor> saved);

// The head, with any rows that `graph` trains. That is a copy of one of the model's graphs.
Value add_head(Graph& graph, const ModelDefinition& model);

// The model's graph for weights in which the saved rows have been replaced beforehand.
Graph without_replacing(const ModelDefinition& model);

// Whether `target` is the whole of a module's name, or its last parts.
inline bool is_named(const std::string& name, const std::string& target) {
  return name == target || name.ends_with("." + target);
}
inline std::string parent_of(const std::string& name) { return name.substr(0, name.rfind('.')); }

}  // namespace treadle
