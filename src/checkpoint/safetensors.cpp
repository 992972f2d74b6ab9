#include "checkpoint/safetensors.h"

#include <algorithm>
#include <bit>
#include <nlohmann/json.hpp>

#include "models/config.h"

namespace treadle {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

using Json = nlohmann::json;

constexpr uint64_t kMaxHeaderBytes = 100'000'000;
constexpr const char* kNamedWeights = "transformers_weights";

std::string single_name(std::string_view variant) {
  return fmt::format("model{}.safetensors", variant);
}
std::string index_name(std::string_view variant) {
  return fmt::format("model.safetensors.index{}.json", variant);
}

Path within(const Path& folder, const std::string& name, const std::string& named_by) {
  const Path relative = Path(name).lexically_normal();
  if (relative.empty() || relative.is_absolute() || *relative.begin() == "..") {
    throw InputError("{} points outside its folder, to {}", named_by, name);
  }
  return folder / relative;
}

constexpr std::pair<std::string_view, at::ScalarType> kDTypes[] = {{"F64", at::kDouble},
                                                                   {"F32", at::kFloat},
                                                                   {"F16", at::kHalf},
                                                                   {"BF16", at::kBFloat16},
                                                                   {"I64", at::kLong},
                                                                   {"I32", at::kInt},
                                                                   {"I16", at::kShort},
                                                                   {"I8", at::kChar},
                                                                   {"U8", at::kByte},
                                                                   {"BOOL", at::kBool},
                                                                   {"F8_E4M3", at::kFloat8_e4m3fn},
                                                                   {"F8_E5M2", at::kFloat8_e5m2}};

int64_t tensor_bytes(const Shape& shape, at::ScalarType dtype) {
  return element_count(shape) * static_cast<int64_t>(c10::elementSize(dtype));
}

FileTensor parse_entry(const Json& entry, const std::shared_ptr<const InputFile>& file,
                       int64_t data_start) {
  FileTensor tensor{parse_stored_dtype(entry.at("dtype")), entry.at("shape").get<Shape>(), file};
  const auto [begin, end] = entry.at("data_offsets").get<std::pair<int64_t, int64_t>>();
  if (begin < 0 || end < begin) throw InputError("its offsets are out of order");
  if (end > file->size() - data_start) throw InputError("the file is cut short");
  auto bytes = static_cast<int64_t>(c10::elementSize(tensor.dtype));
  for (int64_t size : tensor.shape) {
    if (size < 0 || __builtin_mul_overflow(bytes, size, &bytes)) throw InputError("a bad shape");
  }
  if (bytes != end - begin) throw InputError("its shape does not fit its bytes");
  tensor.offset = data_start + begin;
  return tensor;
}

TensorFiles open_shards(const Path& folder, const std::string& index) {
  Metadata places;
  try {
    places = parse_json(read_file(index), index).at("weight_map").get<Metadata>();
  } catch (const Json::exception&) {
    throw InputError("{} has no weight_map from tensor names to file names", index);
  }

  TensorFiles all;
  std::map<std::string, TensorFiles> shards;
  for (const auto& [name, place] : places) {
    const auto [shard, is_new] = shards.try_emplace(place);
    if (is_new) {
      shard->second = open_safetensors(within(folder, place, index));
      all.metadata.merge(shard->second.metadata);
    }
    const auto found = shard->second.tensors.find(name);
    if (found == shard->second.tensors.end()) {
      throw InputError("{} lists the tensor {} in {}, which lacks it", index, name, place);
    }
    all.tensors.insert(*found);
  }
  return all;
}

}  // namespace

std::string stored_dtype_name(at::ScalarType dtype) {
  for (const auto& [name, type] : kDTypes) {
    if (type == dtype) return std::string(name);
  }
  throw GraphError("safetensors cannot store {}", c10::toString(dtype));
}

at::ScalarType parse_stored_dtype(const std::string& name) {
  for (const auto& [known, type] : kDTypes) {
    if (known == name) return type;
  }
  throw InputError("the dtype {} is not supported", name);
}

const FileTensor& TensorFiles::find(const std::string& name, const Shape& shape,
                                    const Path& place) const {
  const auto found = tensors.find(name);
  if (found == tensors.end()) throw InputError("{} lacks the tensor {}", place.string(), name);
  if (found->second.shape != shape) {
    throw InputError("{} holds {} as {}, but the model's config makes it {}", place.string(), name,
                     to_string(found->second.shape), to_string(shape));
  }
  return found->second;
}

Tensor FileTensor::read() const {
  if (decode) return decode();
  Tensor tensor = at::empty(shape, dtype);
  file->read(offset, tensor_bytes(shape, dtype), tensor.data_ptr());
  return tensor;
}

Tensor FileTensor::read(int64_t first, int64_t count) const {
  Tensor tensor = at::empty({count}, dtype);
  file->read(offset + tensor_bytes({first}, dtype), tensor_bytes({count}, dtype),
             tensor.data_ptr());
  return tensor;
}

TensorFiles open_safetensors(const Path& path) {
  const auto file = std::make_shared<const InputFile>(path);
  uint64_t header_bytes = 0;
  file->read(0, sizeof(header_bytes), &header_bytes);
  if (header_bytes > std::min<uint64_t>(kMaxHeaderBytes, file->size() - sizeof(header_bytes))) {
    const bool is_pointer = file->read(0, sizeof(header_bytes)) == "version ";
    throw InputError("{} is {}", path.string(),
                     is_pointer ? "a Git LFS pointer: run git lfs pull"
                                : "cut short, or is not a safetensors file");
  }
  const auto data_start = static_cast<int64_t>(sizeof(header_bytes) + header_bytes);
  const Json header =
      parse_json(file->read(sizeof(header_bytes), header_bytes), "the header of " + path.string());

  TensorFiles result;
  for (const auto& item : header.items()) {
    try {
      if (item.key() != "__metadata__") {
        result.tensors[item.key()] = parse_entry(item.value(), file, data_start);
      } else if (!item.value().is_null()) {
        result.metadata = item.value().get<Metadata>();
      }
    } catch (const Json::exception&) {
      throw InputError("{} is damaged: the entry {} is malformed", path.string(), item.key());
    } catch (const InputError& error) {
      throw InputError("cannot load {} from {}: {}", item.key(), path.string(), error.what());
    }
  }
  return result;
}

bool has_model_tensors(const Path& folder) {
  return std::ranges::any_of(std::array{std::string_view(), kBaseVariant}, [&](auto variant) {
    return is_present(folder / single_name(variant)) || is_present(folder / index_name(variant));
  });
}

TensorFiles open_model_tensors(const Path& folder) {
  if (const Path config = folder / "config.json"; is_present(config)) {
    const std::string name = Config::parse(read_file(config), config).text(kNamedWeights, "");
    if (!name.empty()) {
      const Path path = within(folder, name, config);
      return name.ends_with(".json") ? open_shards(folder, path) : open_safetensors(path);
    }
  }
  for (std::string_view variant : {std::string_view(), kBaseVariant}) {
    if (const Path path = folder / single_name(variant); is_present(path))
      return open_safetensors(path);
    if (const Path path = folder / index_name(variant); is_present(path))
      return open_shards(folder, path);
  }
  const bool pickled = is_present(folder / "pytorch_model.bin") ||
                       is_present(folder / "pytorch_model.bin.index.json");
  throw InputError("{} holds neither {} nor {}{}", folder.string(), single_name(""), index_name(""),
                   pickled ? "; pytorch_model.bin is a pickle, which is never loaded" : "");
}

void require_in_range(const std::string& name, const Tensor& exact, const Tensor& rounded) {
  if (rounded.scalar_type() == at::kHalf &&
      !rounded.isinf().equal(exact.isinf().view_as(rounded))) {
    throw InputError("{} has values beyond float16; use bfloat16 or float32", name);
  }
}

void write_safetensors(const Path& path, std::vector<PendingTensor> tensors, Metadata metadata) {
  // Widest first keeps every tensor aligned.
  std::ranges::stable_sort(tensors, std::greater(), [](const PendingTensor& tensor) {
    return c10::elementSize(tensor.dtype);
  });
  metadata["format"] = "pt";
  Json header = {{"__metadata__", metadata}};
  int64_t offset = 0;
  for (const PendingTensor& tensor : tensors) {
    const int64_t end = offset + tensor_bytes(tensor.shape, tensor.dtype);
    header[tensor.name] = {{"dtype", stored_dtype_name(tensor.dtype)},
                           {"shape", tensor.shape},
                           {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');

  OutputFile file(path);
  const uint64_t header_bytes = text.size();
  file.write(&header_bytes, sizeof(header_bytes));
  file.write(text.data(), std::ssize(text));
  for (const PendingTensor& pending : tensors) {
    const Tensor made = pending.make();
    const Tensor tensor = made.to(pending.dtype).view(pending.shape);
    require_in_range(pending.name, made, tensor);
    file.write(tensor.data_ptr(), static_cast<int64_t>(tensor.nbytes()));
  }
  file.commit();
}

void write_model_tensors(const Path& folder, const std::vector<PendingTensor>& tensors,
                         const Metadata& metadata, int64_t shard_bytes, std::string_view variant) {
  std::vector<std::vector<PendingTensor>> shards(1);
  int64_t total = 0, filled = 0;
  for (const PendingTensor& tensor : tensors) {
    const int64_t bytes = tensor_bytes(tensor.shape, tensor.dtype);
    if (filled > 0 && filled + bytes > shard_bytes) {
      shards.emplace_back();
      filled = 0;
    }
    shards.back().push_back(tensor);
    filled += bytes;
    total += bytes;
  }

  // Only one of the two entry files may remain, or a reader could find older weights.
  std::error_code ignored;
  if (shards.size() == 1) {
    write_safetensors(folder / single_name(variant), tensors, metadata);
    std::filesystem::remove(folder / index_name(variant), ignored);
    return;
  }
  Json index = {{"metadata", {{"total_size", total}}}};
  for (size_t i = 0; i < shards.size(); ++i) {
    const std::string name =
        fmt::format("model{}-{:05}-of-{:05}.safetensors", variant, i + 1, shards.size());
    for (const PendingTensor& tensor : shards[i]) index["weight_map"][tensor.name] = name;
    write_safetensors(folder / name, shards[i], i == 0 ? metadata : Metadata());
  }
  write_file(folder / index_name(variant), index.dump(2) + "\n");
  std::filesystem::remove(folder / single_name(variant), ignored);
}

}  // namespace treadle
