#include "checkpoint/checkpoint_layout.h"

#include <algorithm>

#include "backends/packed.h"
#include "checkpoint/stochastic_rounding.h"

namespace treadle {
namespace {

// Calls visit(piece, its elements) for each piece of a stored tensor.
template <typename Visit>
void for_each_piece(const StoredTensor& stored, const Tensor& data, Visit visit) {
  const Tensor ordered = stored.transposed_rows   ? data.view({-1, stored.transposed_rows}).t()
                         : stored.swaps_last_dims ? data.mT()
                                                  : data;
  const Tensor flat = ordered.contiguous().view(-1);
  int64_t offset = 0;
  for (const Piece& piece : stored.pieces) {
    visit(piece, flat.narrow(0, offset, piece.count));
    offset += piece.count;
  }
}

bool is_kept(const StoredTensor& stored, const Slices& slices) {
  return std::ranges::any_of(stored.pieces,
                             [&](const Piece& piece) { return slices.touches(piece); });
}

// The same from a file, for the pieces that `wants`. Where it can, it reads them in parts, so that
// a large tensor is never held.
template <typename Wants, typename Visit>
void read_pieces(const StoredTensor& stored, const FileTensor& tensor, Wants wants, Visit visit) {
  constexpr int64_t kPart = int64_t{1} << 22;
  if (std::ranges::none_of(stored.pieces, wants)) return;
  if (tensor.decode || stored.transposed_rows) return for_each_piece(stored, tensor.read(), visit);
  int64_t offset = 0;
  for (const Piece& piece : stored.pieces) {
    const int64_t step = stored.swaps_last_dims ? piece.count : kPart;
    for (int64_t done = 0; done < piece.count; done += step) {
      const Piece part{piece.parameter, piece.offset + done, std::min(step, piece.count - done)};
      if (!wants(part)) continue;
      const Tensor data = tensor.read(offset + done, part.count);
      visit(part,
            stored.swaps_last_dims ? data.view({-1, stored.shape.back()}).t().flatten() : data);
    }
    offset += piece.count;
  }
}

// Whether each piece begins a block of the file's, so that it can be taken as it is.
bool has_packed_pieces(const StoredTensor& stored, const FileTensor& tensor) {
  return tensor.blocks &&
         std::all_of(stored.pieces.begin(), stored.pieces.end() - 1, [&](const Piece& piece) {
           return piece.count % block_size(tensor.format) == 0;
         });
}

void distribute_blocks(const StoredTensor& stored, const FileTensor& tensor, const Slices& target) {
  if (!is_kept(stored, target)) return;
  const Tensor blocks = tensor.blocks();
  int64_t offset = 0;
  for (const Piece& piece : stored.pieces) {
    target.write(piece, run_of(blocks, offset, piece.count));
    offset += piece.count;
  }
}

bool is_plain_float(at::ScalarType dtype) {
  return c10::isFloatingType(dtype) && c10::elementSize(dtype) > 1;
}

using Spellings = std::map<std::string, const StoredTensor*>;

Spellings find_spellings(const ModelDefinition& model) {
  Spellings spellings;
  for (const auto* list : {&model.tensors, &model.alternatives}) {
    for (const StoredTensor& stored : *list) {
      spellings[stored.name] = &stored;
      for (const auto& [ours, theirs] : model.renamings) {
        if (stored.name.starts_with(ours))
          spellings[theirs + stored.name.substr(ours.size())] = &stored;
      }
    }
  }
  return spellings;
}

// A tensor beside a weight that we use, such as its bias or scale, would change the maths.
void refuse_if_beside_weight(const std::string& name, const Spellings& spellings,
                             const std::string& folder) {
  const std::string weight = name.substr(0, name.rfind('.')) + ".weight";
  if (spellings.contains(weight)) {
    throw InputError("{} holds {}, for which the model's config leaves no place", folder, name);
  }
}

}  // namespace

std::optional<at::ScalarType> parse_config_dtype(std::string_view name) {
  if (name == "float32") return at::kFloat;
  if (name == "float16") return at::kHalf;
  if (name == "bfloat16") return at::kBFloat16;
  return std::nullopt;
}

Tensor assemble(const StoredTensor& stored, const PieceReader& read) {
  std::vector<Tensor> pieces;
  pieces.reserve(stored.pieces.size());
  for (const Piece& piece : stored.pieces) pieces.push_back(read(piece));
  const Tensor flat = pieces.size() == 1 ? pieces[0] : at::cat(pieces);
  if (stored.swaps_last_dims)
    return flat.view({-1, stored.shape.back(), stored.shape.end()[-2]}).mT().contiguous();
  if (stored.transposed_rows == 0) return flat.view(stored.shape);
  return flat.view({stored.transposed_rows, -1}).t().contiguous().view(stored.shape);
}

void distribute(const StoredTensor& stored, const FileTensor& tensor,
                std::span<const Slices> targets) {
  const auto wants = [&](const Piece& piece) {
    return std::ranges::any_of(targets,
                               [&](const Slices& target) { return target.touches(piece); });
  };
  read_pieces(stored, tensor, wants, [&](const Piece& piece, const Tensor& data) {
    for (const Slices& target : targets) target.write(piece, data);
  });
}

PieceReader read_from_files(const std::vector<StoredTensor>& tensors, const TensorFiles& files) {
  using Start = std::pair<std::string, int64_t>;
  using Source = std::pair<StoredTensor, FileTensor>;
  std::map<Start, std::shared_ptr<const Source>> sources;
  for (const StoredTensor& stored : tensors) {
    const auto source = std::make_shared<const Source>(stored, files.tensors.at(stored.name));
    for (const Piece& piece : stored.pieces) sources[{piece.parameter, piece.offset}] = source;
  }
  return [sources = std::move(sources),
          held = std::map<Start, Tensor>()](const Piece& wanted) mutable {
    const auto& [start, source] =
        *std::prev(sources.upper_bound({wanted.parameter, wanted.offset}));
    if (!held.contains(start)) {
      held.clear();
      for_each_piece(source->first, source->second.read(),
                     [&](const Piece& piece, const Tensor& data) {
                       held[{piece.parameter, piece.offset}] = data;
                     });
    }
    return held.at(start).narrow(0, wanted.offset - start.second, wanted.count);
  };
}

StoredFormats stored_formats(const ModelDefinition& model, const TensorFiles& files) {
  const Spellings spellings = find_spellings(model);
  StoredFormats formats;
  std::set<std::string> plain;
  for (const auto& [name, tensor] : files.tensors) {
    const auto known = spellings.find(name);
    if (known == spellings.end()) continue;
    const bool is_usable = has_packed_pieces(*known->second, tensor);
    for (const Piece& piece : known->second->pieces) {
      if (is_usable) {
        formats[piece.parameter] = tensor.format;
      } else {
        plain.insert(piece.parameter);
      }
    }
  }
  for (const std::string& name : plain) formats.erase(name);
  return formats;
}

CheckpointLayout::CheckpointLayout(const ModelDefinition& model) {
  const std::string name = stored_dtype(model.config);
  for (const StoredTensor& stored : model.tensors) {
    const at::ScalarType dtype = parse_config_dtype(name).value_or(at::kFloat);
    entries_.push_back({stored, stored.name.ends_with(kRouterBias) ? at::kFloat : dtype});
  }
}

CheckpointLayout::CheckpointLayout(const ModelDefinition& model, const TensorFiles& files,
                                   const Path& folder) {
  const Spellings spellings = find_spellings(model);
  std::set<std::pair<std::string, int64_t>> covered;
  std::set<std::string> frozen;
  for (const ParameterSpec& parameter : model.parameters) {
    if (parameter.role == Role::frozen) frozen.insert(parameter.name);
    if (is_packed(parameter.dtype)) packed_[parameter.name] = parameter.dtype;
  }
  for (const auto& [name, tensor] : files.tensors) {
    const auto noted = files.metadata.find(kSourceDType + name);
    Entry entry{{name, tensor.shape},
                noted == files.metadata.end() ? tensor.dtype : parse_stored_dtype(noted->second)};
    entry.is_trained = files.metadata.contains(kStochastic + name);
    if (const auto known = spellings.find(name); known == spellings.end()) {
      refuse_if_beside_weight(name, spellings, folder.string());
      entry.carried = tensor;
      entry.exact_dtype = tensor.dtype;
    } else {
      files.find(name, known->second->shape, folder);
      if (!is_plain_float(tensor.dtype)) {
        throw InputError(
            "{} holds {} as {}; only F32, F16, BF16, FP8, MXFP4 and NF4 weights are supported",
            folder.string(), name, stored_dtype_name(tensor.dtype));
      }
      entry.stored = *known->second;
      entry.stored.name = name;
      if (frozen.contains(entry.stored.pieces[0].parameter) &&
          !is_quantized_on_loading(entry, tensor))
        entry.exact_dtype = tensor.dtype;
      for (const Piece& piece : entry.stored.pieces) {
        entry.repeats |= !covered.emplace(piece.parameter, piece.offset).second;
      }
    }
    entries_.push_back(std::move(entry));
  }
  for (const StoredTensor& stored : model.tensors) {
    for (const Piece& piece : stored.pieces) {
      if (!covered.contains({piece.parameter, piece.offset})) {
        throw InputError("{} lacks the tensor {}", folder.string(), stored.name);
      }
    }
  }
  keep_originals(model, files);
}

void CheckpointLayout::mark_trained(const std::set<std::string>& parameters) {
  for (Entry& entry : entries_) {
    if (entry.carried) continue;
    entry.is_trained = std::ranges::any_of(entry.stored.pieces, [&](const Piece& piece) {
      return parameters.contains(piece.parameter);
    });
  }
}

void CheckpointLayout::keep_originals(const ModelDefinition& model, const TensorFiles& files) {
  std::set<std::string> narrow;
  for (const ParameterSpec& parameter : model.parameters) {
    if (parameter.role == Role::frozen && parameter.dtype == DType::bf16)
      narrow.insert(parameter.name);
  }
  originals_.clear();
  std::vector<StoredTensor> tensors;
  for (const Entry& entry : entries_) {
    if (entry.carried || entry.repeats || !narrow.contains(entry.stored.pieces[0].parameter))
      continue;
    const auto found = files.tensors.find(entry.stored.name);
    if (found == files.tensors.end()) continue;  // Loading names it.
    tensors.push_back(entry.stored);
    if (found->second.dtype == at::kBFloat16) continue;
    for (const Piece& piece : entry.stored.pieces) originals_.insert(piece.parameter);
  }
  // Otherwise no file is held open, which would keep a deleted checkpoint's space.
  read_original_ = originals_.empty() ? nullptr : read_from_files(tensors, files);
}

PieceReader CheckpointLayout::with_originals(const PieceReader& read) const {
  return [this, &read, read_original = read_original_](const Piece& piece) {
    return originals_.contains(piece.parameter) ? read_original(piece) : read(piece);
  };
}

void CheckpointLayout::load(const TensorFiles& files, const Path& folder,
                            std::span<const Slices> targets) const {
  for (const Entry& entry : entries_) {
    if (entry.carried) continue;
    const FileTensor& tensor = files.find(entry.stored.name, entry.stored.shape, folder);
    if (!entry.repeats) {
      if (packed_.contains(entry.stored.pieces[0].parameter) &&
          !is_quantized_on_loading(entry, tensor)) {
        distribute_blocks(entry.stored, tensor, targets[0]);
      } else {
        distribute(entry.stored, tensor, targets);
      }
      continue;
    }
    const auto wants = [&](const Piece& piece) { return targets[0].touches(piece); };
    read_pieces(entry.stored, tensor, wants, [&](const Piece& piece, const Tensor& data) {
      if (targets[0].equals(piece, data)) return;
      throw InputError(
          "{} holds {} and another tensor for the same weight, and they differ; if the head is not "
          "the embedding, set tie_word_embeddings to false",
          folder.string(), entry.stored.name);
    });
  }
}

PieceReader CheckpointLayout::reader(const TensorFiles& files) const {
  std::vector<StoredTensor> tensors;
  std::set<std::string> quantized;
  for (const Entry& entry : entries_) {
    if (entry.carried || entry.repeats) continue;
    tensors.push_back(entry.stored);
    if (!is_quantized_on_loading(entry, files.tensors.at(entry.stored.name))) continue;
    for (const Piece& piece : entry.stored.pieces) quantized.insert(piece.parameter);
  }
  return [quantized, read = read_from_files(tensors, files)](const Piece& piece) {
    const Tensor values = read(piece);
    return quantized.contains(piece.parameter) ? unpack(quantize_nf4(values), piece.count) : values;
  };
}

bool CheckpointLayout::is_quantized_on_loading(const Entry& entry, const FileTensor& tensor) const {
  const auto found = packed_.find(entry.stored.pieces[0].parameter);
  return found != packed_.end() &&
         (found->second != tensor.format || !has_packed_pieces(entry.stored, tensor));
}

PendingTensor CheckpointLayout::Entry::pending(const PieceReader& read, at::ScalarType as) const {
  return {stored.name, as, stored.shape,
          [this, &read] { return carried ? carried->read() : assemble(stored, read); }};
}

const std::string& CheckpointLayout::first_name(const Entry& entry) const {
  if (!entry.repeats) return entry.stored.name;
  const Piece& start = entry.stored.pieces[0];
  const auto holds_start = [&](const Entry& other) {
    return std::ranges::any_of(other.stored.pieces, [&](const Piece& piece) {
      return piece.parameter == start.parameter && piece.offset == start.offset;
    });
  };
  return std::ranges::find_if(entries_, holds_start)->stored.name;
}

at::ScalarType CheckpointLayout::main_dtype() const {
  const auto size = [](const Entry& entry) {
    return entry.carried ? 0 : element_count(entry.stored.shape);
  };
  return std::ranges::max_element(entries_, {}, size)->dtype;
}

std::vector<PendingTensor> CheckpointLayout::exported(const PieceReader& read,
                                                      std::optional<at::ScalarType> dtype) const {
  const at::ScalarType main = main_dtype();
  std::vector<PendingTensor> tensors;
  for (const Entry& entry : entries_) {
    const bool converts = dtype && (!entry.carried || entry.dtype == main) &&
                          !entry.stored.name.ends_with(kRouterBias);
    PendingTensor& tensor =
        tensors.emplace_back(entry.pending(read, converts ? *dtype : entry.dtype));
    if (!entry.is_trained || (tensor.dtype != at::kBFloat16 && tensor.dtype != at::kHalf)) continue;
    tensor.make = [exact = tensor.make, as = tensor.dtype, key = first_name(entry)] {
      const Tensor values = exact().to(at::kFloat), rounded = round_stochastically(values, as, key);
      require_in_range(key, values, rounded);
      return rounded;
    };
  }
  return tensors;
}

std::vector<PendingTensor> CheckpointLayout::exact(const PieceReader& read,
                                                   Metadata& metadata) const {
  std::vector<PendingTensor> tensors;
  metadata[kStochastic] = "";  // Even if nothing has trained, this tells it from format 2.
  for (const Entry& entry : entries_) {
    tensors.push_back(entry.pending(read, entry.exact_dtype));
    if (tensors.back().dtype != entry.dtype) {
      metadata[kSourceDType + entry.stored.name] = stored_dtype_name(entry.dtype);
    }
    if (entry.is_trained) metadata[kStochastic + entry.stored.name] = "";
  }
  return tensors;
}

}  // namespace treadle
