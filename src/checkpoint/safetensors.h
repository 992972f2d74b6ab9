// The safetensors format, read and written one tensor at a time.
#pragma once

#include <functional>
#include <memory>

#include "backends/tensor.h"
#include "base/file.h"

namespace treadle {

using Metadata = std::map<std::string, std::string>;

// A tensor that still lies in its file.
struct FileTensor {
  at::ScalarType dtype = at::kFloat;
  Shape shape;
  std::shared_ptr<const InputFile> file;
  int64_t offset = 0;
  std::function<Tensor()> decode;  // If set, it gives the tensor in place of the bytes.
  // If set, the file holds it in the packed `format`, and this gives its blocks, flat. A matrix's
  // lie along its inputs, whichever way `shape` has it.
  std::function<Tensor()> blocks;
  DType format = DType::f32;

  Tensor read() const;
  // So many of its elements from `first` on, flat. It must need no decoding.
  Tensor read(int64_t first, int64_t count) const;
};

struct TensorFiles {
  std::map<std::string, FileTensor> tensors;
  Metadata metadata;

  // Throws InputError, naming `place`, unless the tensor is there in that shape.
  const FileTensor& find(const std::string& name, const Shape& shape, const Path& place) const;
};

// Weights that are incomplete without their adapters are model.base.safetensors, so that
// transformers does not take them for the model.
inline constexpr std::string_view kBaseVariant = ".base";

// Both check every header against its file's size, and throw InputError naming the file.
TensorFiles open_safetensors(const Path& path);
// As transformers chooses: the file or index that config.json names as transformers_weights, else
// model.safetensors, else the shards of model.safetensors.index.json. Failing those,
// kBaseVariant's.
TensorFiles open_model_tensors(const Path& folder);
// Whether write_model_tensors has written there.
bool has_model_tensors(const Path& folder);

// A tensor that is made only when its turn comes to be written.
struct PendingTensor {
  std::string name;
  at::ScalarType dtype = at::kFloat;
  Shape shape;
  std::function<Tensor()> make;
};

void write_safetensors(const Path& path, std::vector<PendingTensor> tensors, Metadata metadata);
// One file, or shards of about `shard_bytes` with their index.
void write_model_tensors(const Path& folder, const std::vector<PendingTensor>& tensors,
                         const Metadata& metadata, int64_t shard_bytes,
                         std::string_view variant = "");
// Throws InputError if `rounded` is float16, and has overflowed.
void require_in_range(const std::string& name, const Tensor& exact, const Tensor& rounded);

// The format's names for dtypes, such as "BF16".
std::string stored_dtype_name(at::ScalarType dtype);
at::ScalarType parse_stored_dtype(const std::string& name);

}  // namespace treadle
