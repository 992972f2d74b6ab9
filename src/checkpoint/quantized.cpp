#include "checkpoint/quantized.h"

#include <cmath>

#include "checkpoint/checkpoint_layout.h"

namespace treadle {
namespace {

Tensor dequantize(const FileTensor& weight, const FileTensor& scale, const Shape& block) {
  Tensor values = weight.read().to(at::kFloat);
  if (block.empty()) return values.mul_(scale.read().to(at::kFloat).flatten());
  const Tensor scales = scale.read().to(at::kFloat).repeat_interleave(block[1], -1);
  const int64_t rows = values.size(-2), columns = values.size(-1);
  for (int64_t first = 0; first < rows; first += block[0]) {
    values.slice(-2, first, first + block[0])
        .mul_(scales.narrow(-2, first / block[0], 1).narrow(-1, 0, columns));
  }
  return values;
}

// Without a block, the whole tensor has one scale.
void fold_fp8(TensorFiles& files, const Shape& block) {
  for (auto& [name, tensor] : files.tensors) {
    if (!c10::isFloat8Type(tensor.dtype)) continue;
    const Path& path = tensor.file->path();
    if (tensor.shape.size() < 2)
      throw InputError("{} in {} is FP8 but no matrix", name, path.string());
    Shape blocks = tensor.shape;
    for (size_t i = 0; i < block.size(); ++i) {
      int64_t& size = blocks[blocks.size() - 2 + i];
      size = (size + block[i] - 1) / block[i];
    }
    const std::string scale_name = name + "_scale_inv";
    if (block.empty()) {
      const auto found = files.tensors.find(scale_name);
      blocks = found != files.tensors.end() && element_count(found->second.shape) == 1
                   ? found->second.shape
                   : Shape();
      // Activations are not quantised here.
      files.tensors.erase(name.substr(0, name.rfind('.')) + ".activation_scale");
    }
    const FileTensor scale = files.find(scale_name, blocks, path.parent_path());
    tensor.decode = [weight = tensor, scale, block] { return dequantize(weight, scale, block); };
    tensor.dtype = at::kFloat;
    files.metadata[kSourceDType + name] = stored_dtype_name(at::kBFloat16);
    files.tensors.erase(scale_name);
  }
}

constexpr int64_t kBlockBytes = 16;

// A byte holds two values, the low half first, and each block has a power of two. The result is
// exact in bf16, and is [experts, in, out], as such a model is stored unquantised.
Tensor unpack_mxfp4(const FileTensor& blocks, const FileTensor& scales) {
  constexpr float kValues[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};
  const Tensor codes = blocks.read(), exponents = scales.read();
  const Tensor values =
      at::empty({codes.size(0), codes.size(1), codes.size(2) * 2 * kBlockBytes}, at::kBFloat16);
  const uint8_t* code = codes.data_ptr<uint8_t>();
  auto* value = values.data_ptr<at::BFloat16>();
  for (uint8_t exponent : elements<uint8_t>(exponents)) {
    const float scale = std::ldexp(1.0F, exponent - 127);
    for (const uint8_t* end = code + kBlockBytes; code < end; ++code) {
      *value++ = kValues[*code & 15] * scale;
      *value++ = kValues[*code >> 4] * scale;
    }
  }
  return values.mT().contiguous();
}

void fold_mxfp4(TensorFiles& files) {
  constexpr std::string_view kBlocks = "_blocks";
  std::vector<std::string> names;
  for (const auto& [name, tensor] : files.tensors) {
    if (name.ends_with(kBlocks) && tensor.dtype == at::kByte)
      names.push_back(name.substr(0, name.size() - kBlocks.size()));
  }
  for (const std::string& name : names) {
    const FileTensor blocks = files.tensors.extract(name + "_blocks").mapped();
    const Shape& shape = blocks.shape;
    const Path& path = blocks.file->path();
    if (shape.size() != 4 || shape[3] != kBlockBytes) {
      throw InputError("{}_blocks in {} is {}, and not MXFP4's [experts, rows, blocks, 16]", name,
                       path.string(), to_string(shape));
    }
    const FileTensor scales =
        files.find(name + "_scales", {shape[0], shape[1], shape[2]}, path.parent_path());
    if (scales.dtype != at::kByte)
      throw InputError("{}_scales in {} is not U8", name, path.string());
    files.tensors.erase(name + "_scales");
    files.tensors[name] = {
        at::kBFloat16, {shape[0], shape[2] * 2 * kBlockBytes, shape[1]}, blocks.file, 0, [=] {
          return unpack_mxfp4(blocks, scales);
        }};
  }
}

}  // namespace

void fold_scales(TensorFiles& files, const Config& config) {
  fold_fp8(files, fp8_block(config));
  fold_mxfp4(files);
}

}  // namespace treadle
