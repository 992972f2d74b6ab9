// The head and sampling: cuBLAS makes the logits, and the CUDA kernels do the rest.

#include "ops/head.h"

#include "backends/aten/products.h"
#include "backends/cuda/launcher.h"
#include "backends/head_chunks.h"

namespace treadle::cuda_ops {
namespace {

float inverse_of(double temperature) { return static_cast<float>(1 / temperature); }

// The inputs that both passes have, cut into chunks of rows.
class Head {
 public:
  Head(const KernelCall& c, size_t first_input)
      : c_(c), op_(c.op<ops::HeadBase>()), in_(c.in.subspan(first_input)) {}

  // Calls visit(first row, those rows of h).
  template <typename Visit>
  void for_each_chunk(Visit visit) const {
    for (int64_t first = 0; first < in_[0].size(0); first += op_.chunk_rows) {
      visit(first, in_[0].slice(0, first, first + op_.chunk_rows));
    }
  }

  Tensor room_for(const Tensor& h, at::ScalarType dtype) const {
    return c_.arena.allocate({h.size(0), in_[1].size(0)}, dtype);
  }

  cuda::HeadChunk chunk(int64_t first, const Tensor& logits) const {
    return {in(logits),   first,        logits.size(0), width(logits), inverse_of(op_.temperature),
            ints(in_[2]), ints(in_[3]), in_[2].size(0)};
  }

 private:
  const KernelCall& c_;
  const ops::HeadBase& op_;
  std::span<const Tensor> in_;
};

bool logprob_head(const KernelCall& c, Launcher& l) {
  if (c.op<ops::HeadBase>().soft_cap != 0) return false;
  const Head head(c, 0);
  float *logprobs = floats(c.output(0)), *lse = floats(c.output(1));
  const int64_t kept_rows = c.out[2].wanted ? c.output(2).size(0) : 0;
  if (c.out[3].wanted) c.output(3);
  head.for_each_chunk([&](int64_t first, const Tensor& h) {
    const Tensor logits = first + h.size(0) <= kept_rows ? c.output(2).narrow(0, first, h.size(0))
                                                         : head.room_for(h, c.out[2].dtype);
    aten::write_product(logits, h, c.in[1].t());
    l.kernels.logprobs(l, head.chunk(first, logits), logprobs, lse);
    note_best(c, first, logits);
  });
  return true;
}

bool logprob_head_grad(const KernelCall& c, Launcher& l) {
  if (c.op<ops::HeadBase>().soft_cap != 0) return false;
  const Head head(c, 1);
  const Tensor &w = c.in[2], &kept = c.in[6];
  const Tensor dh = c.out[0].wanted ? c.output(0) : Tensor();
  const Tensor dw = c.out[1].wanted ? c.accumulator(1) : Tensor();
  head.for_each_chunk([&](int64_t first, const Tensor& h) {
    const bool is_kept = first + h.size(0) <= kept.size(0);
    const Tensor logits =
        is_kept ? kept.narrow(0, first, h.size(0)) : aten::product(h, w.t(), kept.scalar_type());
    const Tensor dlogits = !is_kept && logits.scalar_type() == h.scalar_type()
                               ? logits
                               : head.room_for(h, h.scalar_type());
    l.kernels.logits_grad(l, head.chunk(first, logits), floats(c.in[0]), floats(c.in[5]),
                          out(dlogits));
    if (dh.defined()) aten::write_product(dh.narrow(0, first, h.size(0)), dlogits, w);
    if (dw.defined()) aten::add_product(dw, dlogits.t(), h);
  });
  return true;
}

bool join_vocabulary(const KernelCall& c, Launcher& l) {
  const auto& op = c.op<ops::JoinVocabulary>();
  l.kernels.join_vocabulary(
      l, {static_cast<int>(op.shares), static_cast<int>(op.vocab), c.out[1].shape[0],
          c.in[0].size(0), floats(c.in[0]), floats(c.in[1]), ints(c.in[2]), ints(c.in[3]),
          floats(c.output(0)), floats(c.output(1))});
  return true;
}

// Its log-probabilities need not round as JoinVocabulary's do, since cuBLAS's logits do not either.
bool sample(const KernelCall& c, Launcher& l) {
  return l.kernels.sample(
      l, {in(c.in[0]), width(c.in[0]), c.in[3].data_ptr<double>(), c.in[1].size(0), ints(c.in[1]),
          c.in[2].data_ptr<double>(), ints(c.output(0)), out(c.output(1)), out(c.output(2))});
}

}  // namespace

void add_head_kernels(KernelTable& table) {
  table["logprob_head"] = kernel<logprob_head>;
  table["logprob_head_grad"] = kernel<logprob_head_grad>;
  table["join_vocabulary"] = kernel<join_vocabulary>;
  table["sample"] = kernel<sample>;
}

}  // namespace treadle::cuda_ops
