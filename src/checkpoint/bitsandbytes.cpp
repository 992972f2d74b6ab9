#include "checkpoint/bitsandbytes.h"

#include "backends/cpu/kernels/blocks.h"
#include "checkpoint/checkpoint_layout.h"

namespace treadle {
namespace {

constexpr std::string_view kState = ".quant_state.bitsandbytes__";
constexpr int64_t kMaxStateBytes = 1 << 16;

int64_t blocks_for(int64_t count, int64_t size) { return (count + size - 1) / size; }

// A byte of codes holds two neighbours, the first in its high half.
class StoredMatrix {
 public:
  // Takes its parts out of `files`.
  StoredMatrix(TensorFiles& files, const std::string& name, const Config& state)
      : shape(state.integers("shape")), block_(state.dimension("blocksize", 64)) {
    if (shape.size() != 2 || std::ranges::min(shape) < 1 ||
        std::ranges::max(shape) > Config::kMaxDimension)
      state.refuse("shape", "it must be a matrix's");
    const Path folder = files.tensors.at(name).file->path().parent_path();
    const auto take = [&](const char* ending, int64_t length) {
      FileTensor part = files.find(name + ending, {length}, folder);
      files.tensors.erase(name + ending);
      return part;
    };
    const int64_t count = element_count(shape), blocks = blocks_for(count, block_);
    codes_ = files.tensors.at(name);
    if (element_count(codes_.shape) * static_cast<int64_t>(c10::elementSize(codes_.dtype)) <
        blocks_for(count, 2))
      throw InputError("{} in {} has too few codes for {}", name, folder.string(),
                       to_string(shape));
    values_ = take(".quant_map", 16);
    scales_ = take(".absmax", blocks);
    if (!state.has("nested_blocksize")) return;
    if (scales_.dtype != at::kByte)
      throw InputError("{}.absmax in {} is not U8", name, folder.string());
    const int64_t size = state.dimension("nested_blocksize", 256);
    nested_ = {take(".nested_quant_map", 256), take(".nested_absmax", blocks_for(blocks, size)),
               size, static_cast<float>(state.number("nested_offset", 0))};
  }

  Shape shape;

  bool is_nf4() const {
    return block_ % block_size(DType::nf4) == 0 &&
           std::ranges::equal(elements<float>(values_.read().to(at::kFloat)), cpu::Nf4::kValues);
  }

  Tensor values() const {
    const Tensor codes = codes_.read(), table = values_.read().to(at::kFloat), all = scales();
    const auto* bytes = static_cast<const uint8_t*>(codes.data_ptr());
    const float *value = table.data_ptr<float>(), *scale = all.data_ptr<float>();
    Tensor result = at::empty(shape, at::kFloat);
    for (int64_t i = 0; float& element : elements<float>(result)) {
      element = value[code(bytes, i)] * scale[i / block_];
      ++i;
    }
    return result;
  }

  Tensor blocks() const {
    constexpr int64_t kSize = block_size(DType::nf4), kBytes = dtype_bytes(DType::nf4);
    const int64_t count = element_count(shape);
    const Tensor codes = codes_.read(), all = scales();
    const auto* bytes = static_cast<const uint8_t*>(codes.data_ptr());
    Tensor result = at::empty({blocks_for(count, kSize) * kBytes}, scalar_type(DType::nf4));
    uint8_t* block = result.data_ptr<uint8_t>();
    const float* scale = all.data_ptr<float>();
    for (int64_t first = 0; first < count; first += kSize, block += kBytes) {
      std::memcpy(block, scale + first / block_, sizeof(float));
      cpu::write_codes(block + sizeof(float), kSize,
                       [&](int64_t i) { return code(bytes, std::min(first + i, count - 1)); });
    }
    return result;
  }

 private:
  // The scales may themselves be quantised, to 8 bits.
  struct Nested {
    FileTensor values, scales;
    int64_t block;
    float offset;
  };

  static int code(const uint8_t* bytes, int64_t index) {
    return bytes[index >> 1] >> (index & 1 ? 0 : 4) & 15;
  }

  Tensor scales() const {
    const Tensor stored = scales_.read();
    if (!nested_) return stored.to(at::kFloat);
    const Tensor factors =
        nested_->scales.read()
            .to(at::kFloat)
            .index_select(0, at::arange(stored.numel()).floor_divide(nested_->block));
    return nested_->values.read().to(at::kFloat).index_select(0, stored.to(at::kInt)) * factors +
           nested_->offset;
  }

  int64_t block_;
  FileTensor codes_, values_, scales_;
  std::optional<Nested> nested_;
};

}  // namespace

void fold_bitsandbytes(TensorFiles& files, const Config& config) {
  std::vector<std::string> states;
  for (const auto& [name, tensor] : files.tensors) {
    if (name.find(kState) != std::string::npos) states.push_back(name);
  }
  // GPT-2 stores its matrices as [in, out], but they are quantised as [out, in].
  const bool is_transposed = config.text("model_type", "") == "gpt2";
  for (const std::string& key : states) {
    const FileTensor text = files.tensors.extract(key).mapped();
    const std::string name = key.substr(0, key.find(kState));
    const std::string what = fmt::format("{} in {}", key, text.file->path().string());
    if (text.dtype != at::kByte || element_count(text.shape) > kMaxStateBytes ||
        !files.tensors.contains(name))
      throw InputError("{} is not the state of a quantised tensor", what);
    const Config state =
        Config::parse(text.file->read(text.offset, element_count(text.shape)), what);
    const StoredMatrix matrix(files, name, state);

    FileTensor& tensor = files.tensors.at(name);
    tensor = {
        .shape = matrix.shape, .file = tensor.file, .decode = [=] { return matrix.values(); }};
    if (is_transposed && name.find(".c_") != std::string::npos) {
      std::swap(tensor.shape[0], tensor.shape[1]);
      tensor.decode = [=] { return matrix.values().t().contiguous(); };
    }
    if (matrix.is_nf4()) {
      tensor.blocks = [=] { return matrix.blocks(); };
      tensor.format = DType::nf4;
    }
    const at::ScalarType made_from =
        parse_config_dtype(state.text("dtype", "")).value_or(at::kBFloat16);
    files.metadata[kSourceDType + name] = stored_dtype_name(made_from);
  }
}

}  // namespace treadle
