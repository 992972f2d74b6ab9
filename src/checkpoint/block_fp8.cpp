#include "checkpoint/block_fp8.h"

#include "checkpoint/checkpoint_layout.h"

namespace treadle {
namespace {

Tensor dequantize(const FileTensor& weight, const FileTensor& scale, const Shape& block) {
  const Tensor values = weight.read().to(at::kFloat);
  const Tensor scales = scale.read().to(at::kFloat).repeat_interleave(block[1], -1);
  const int64_t rows = values.size(-2), columns = values.size(-1);
  for (int64_t first = 0; first < rows; first += block[0]) {
    values.slice(-2, first, first + block[0])
        .mul_(scales.narrow(-2, first / block[0], 1).narrow(-1, 0, columns));
  }
  return values;
}

}  // namespace

void fold_block_scales(TensorFiles& files, const Config& config) {
  const Shape block = fp8_block(config);
  for (auto& [name, tensor] : files.tensors) {
    if (!c10::isFloat8Type(tensor.dtype)) continue;
    const Path& path = tensor.file->path();
    if (tensor.shape.size() < 2)
      throw InputError("{} in {} is FP8 but no matrix", name, path.string());
    Shape blocks = tensor.shape;
    for (size_t i = 0; i < 2; ++i) {
      int64_t& size = blocks[blocks.size() - 2 + i];
      size = (size + block[i] - 1) / block[i];
    }
    const std::string scale_name = name + "_scale_inv";
    const FileTensor scale = files.find(scale_name, blocks, path.parent_path());
    tensor.decode = [weight = tensor, scale, block] { return dequantize(weight, scale, block); };
    tensor.dtype = at::kFloat;
    files.metadata[kSourceDType + name] = stored_dtype_name(at::kBFloat16);
    files.tensors.erase(scale_name);
  }
}

}  // namespace treadle
