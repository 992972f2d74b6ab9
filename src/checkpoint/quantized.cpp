#include "checkpoint/quantized.h"

#include "backends/cpu/kernels/blocks.h"
#include "backends/packed.h"
#include "checkpoint/bitsandbytes.h"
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

// In the file a byte holds two neighbours, the first in its low half.
Tensor mxfp4_blocks(const FileTensor& stored_codes, const FileTensor& stored_scales) {
  const Tensor codes = stored_codes.read(), scales = stored_scales.read();
  constexpr int64_t kBytes = dtype_bytes(DType::mxfp4);
  Tensor blocks = at::empty({scales.numel() * kBytes}, scalar_type(DType::mxfp4));
  auto* block = static_cast<uint8_t*>(blocks.data_ptr());
  const uint8_t* own = codes.data_ptr<uint8_t>();
  for (uint8_t exponent : elements<uint8_t>(scales)) {
    *block = exponent;
    cpu::write_codes(block + 1, 2 * kBlockBytes,
                     [&](int64_t i) { return own[i / 2] >> i % 2 * 4 & 15; });
    block += kBytes;
    own += kBlockBytes;
  }
  return blocks;
}

// Exact in bf16, and [experts, in, out], as such a model is stored unquantised.
Tensor unpack_mxfp4(const Tensor& blocks, const Shape& shape) {
  Tensor values = at::empty(shape, at::kBFloat16);
  const int64_t count = shape[1] * shape[2];
  for (int64_t expert = 0; expert < shape[0]; ++expert)
    values[expert].copy_(
        unpack(run_of(blocks, expert * count, count), count).view({shape[2], -1}).t());
  return values;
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
    const Shape plain = {shape[0], shape[2] * 2 * kBlockBytes, shape[1]};
    const auto packed = [=] { return mxfp4_blocks(blocks, scales); };
    files.tensors[name] = {.dtype = at::kBFloat16,
                           .shape = plain,
                           .file = blocks.file,
                           .decode = [=] { return unpack_mxfp4(packed(), plain); },
                           .blocks = packed,
                           .format = DType::mxfp4};
  }
}

}  // namespace

void fold_scales(TensorFiles& files, const Config& config) {
  fold_fp8(files, fp8_block(config));
  fold_mxfp4(files);
  fold_bitsandbytes(files, config);
}

}  // namespace treadle
