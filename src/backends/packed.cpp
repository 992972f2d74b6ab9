#include "backends/packed.h"

#include "backends/backend.h"
#include "backends/cpu/kernels/blocks.h"
#include "base/round_up.h"

namespace treadle {
namespace {

// In parts, which bound the indices and the fp32 values that lie between.
void unpack_reference(const KernelCall& c) {
  constexpr int64_t kBlocksAtOnce = 1 << 18;
  const DType dtype = dtype_of(c.in[0]);
  if (!is_packed(dtype)) return c.set(0, c.in[0]);
  const bool is_nf4 = dtype == DType::nf4;
  const Tensor table = code_values(dtype, c.device());
  const int64_t scale_bytes = dtype_bytes(dtype) - block_size(dtype) / 2;
  const Tensor all = c.in[0].view(at::kByte).view({-1, dtype_bytes(dtype)});
  const Tensor out = c.output(0).view({-1, block_size(dtype)});
  for (int64_t first = 0; first < all.size(0); first += kBlocksAtOnce) {
    const Tensor blocks = all.slice(0, first, first + kBlocksAtOnce);
    const Tensor own = blocks.narrow(1, 0, scale_bytes).clone(at::MemoryFormat::Contiguous);
    const Tensor scales = (is_nf4 ? own : own.to(at::kInt) * (1 << 23)).view(at::kFloat);
    const Tensor runs = blocks.slice(1, scale_bytes).unflatten(1, {-1, cpu::kRunBytes});
    const Tensor codes = at::cat({runs.bitwise_and(15), runs.bitwise_right_shift(4)}, 2);
    const Tensor values = table.index_select(0, codes.flatten().to(at::kInt));
    out.narrow(0, first, blocks.size(0)).copy_(values.view({blocks.size(0), -1}).mul_(scales));
  }
}

void unpack_tuned(const KernelCall& c) {
  const DType dtype = dtype_of(c.in[0]);
  c.backend.cpu().widen({c.in[0].data_ptr(), dtype, 1, c.output(0).numel()},
                        c.output(0).data_ptr<float>());
}

}  // namespace

void add_reference_packed_kernels(KernelTable& table) {
  table["unpack"] = invariant(unpack_reference);
}
void add_tuned_packed_kernels(KernelTable& table) { table["unpack"] = invariant(unpack_tuned); }

Tensor code_values(DType dtype, Device device) {
  const auto& values = dtype == DType::nf4 ? cpu::Nf4::kValues : cpu::Mxfp4::kValues;
  return device_constant({values.begin(), values.end()}, device);
}

Tensor run_of(const Tensor& flat, int64_t first, int64_t count) {
  if (!is_packed(flat)) return flat.narrow(0, first, count);
  const DType dtype = dtype_of(flat);
  return flat.narrow(0, byte_size(dtype, first),
                     byte_size(dtype, round_up(count, block_size(dtype))));
}

Tensor quantize_nf4(const Tensor& values) {
  constexpr DType kNf4 = DType::nf4;
  const Tensor wide = values.to(at::kFloat).contiguous();
  Tensor blocks =
      at::empty({byte_size(kNf4, round_up(wide.numel(), block_size(kNf4)))}, scalar_type(kNf4));
  cpu::quantize_nf4(wide.data_ptr<float>(), wide.numel(), blocks.data_ptr<uint8_t>());
  return blocks;
}

Tensor unpack(const Tensor& blocks, int64_t count) {
  const DType dtype = dtype_of(blocks);
  const Tensor values = at::empty({elements_in(dtype, blocks.numel())}, at::kFloat);
  cpu::available_kernels()[0]->widen({blocks.data_ptr(), dtype, 1, values.numel()},
                                     values.data_ptr<float>());
  return values.narrow(0, 0, count);
}

}  // namespace treadle
