#include "cuda_only_ops.h"

#include <ATen/TensorOperators.h>

#include <cmath>
#include <map>

namespace pretend {
namespace {

using at::Tensor;

Tensor wide_product(const c10::IValue& left, const c10::IValue& right, const c10::IValue& dtype) {
  const Tensor &a = left.toTensor(), &b = right.toTensor();
  TORCH_CHECK(a.scalar_type() == at::kBFloat16 && b.scalar_type() == at::kBFloat16 &&
                  dtype.toScalarType() == at::kFloat && a.dim() == b.dim(),
              "a product with out_dtype takes bf16 and gives fp32");
  return a.to(at::kFloat).matmul(b.to(at::kFloat));
}

Values into(const c10::IValue& out, const Tensor& result) {
  TORCH_CHECK(out.toTensor().scalar_type() == at::kFloat &&
              out.toTensor().sizes() == result.sizes());
  return {out.toTensor().copy_(result)};
}

Values mm(const Values& in) { return {wide_product(in[0], in[1], in[2])}; }
Values mm_out(const Values& in) { return into(in[3], wide_product(in[0], in[1], in[2])); }
Values addmm_out(const Values& in) {
  return into(in[6], in[0].toTensor() * in[4].toScalar() +
                         wide_product(in[1], in[2], in[3]) * in[5].toScalar());
}

void require_aligned(const Tensor& x) {
  TORCH_CHECK(x.scalar_type() == at::kBFloat16 && x.numel() > 0, "it takes bf16, and some");
  TORCH_CHECK(x.storage_offset() % 8 == 0, "rows must begin at multiples of 16 bytes");
  for (int64_t stride : x.strides())
    TORCH_CHECK(stride == 1 || stride % 8 == 0, "rows must begin at multiples of 16 bytes");
}

std::vector<int64_t> integers(const Tensor& x) {
  TORCH_CHECK(x.scalar_type() == at::kInt && x.dim() == 1 && x.is_contiguous());
  return {x.data_ptr<int32_t>(), x.data_ptr<int32_t>() + x.numel()};
}

Values grouped_mm(const Values& in) {
  const Tensor &a = in[0].toTensor(), &b = in[1].toTensor();
  require_aligned(a);
  require_aligned(b);
  const std::vector<int64_t> ends = integers(in[2].toTensor());
  const bool sums_rows = b.dim() == 2;
  TORCH_CHECK(!sums_rows || (a.stride(0) == 1 && b.stride(1) == 1),
              "groups of any size must run down the rows of both operands");
  const Tensor out = sums_rows ? a.new_full({std::ssize(ends), a.size(0), b.size(1)}, NAN)
                               : a.new_full({a.size(0), b.size(2)}, NAN);
  const Tensor left = a.to(at::kFloat), right = b.to(at::kFloat);
  for (int64_t group = 0, begin = 0; group < std::ssize(ends); begin = ends[group++]) {
    if (begin == ends[group]) continue;  // As on sm_100, an empty group is left unwritten.
    if (sums_rows) {
      out[group].copy_(left.slice(1, begin, ends[group]).mm(right.slice(0, begin, ends[group])));
    } else {
      out.slice(0, begin, ends[group]).copy_(left.slice(0, begin, ends[group]).mm(right[group]));
    }
  }
  return {out};
}

// One sequence of a flash call, in fp32 and with heads leading.
struct Sequence {
  int64_t query_begin, query_end, key_begin, key_end;
  Tensor q, k, v, scores;

  Tensor own(const Tensor& x) const { return x.slice(0, query_begin, query_end).transpose(0, 1); }
  Tensor seen(const Tensor& x) const { return x.slice(0, key_begin, key_end).transpose(0, 1); }
};

// `sizes` are cum_seq_q, cum_seq_k, max_q, max_k, dropout_p and is_causal. `options` are the scale
// and window_size_left.
std::vector<Sequence> sequences_of(const c10::IValue* qkv, const c10::IValue* sizes,
                                   const c10::IValue* options) {
  for (int i = 0; i < 3; ++i) {
    const Tensor& x = qkv[i].toTensor();
    require_aligned(x);
    TORCH_CHECK(x.dim() == 3 && x.stride(2) == 1 && x.size(2) % 8 == 0 && x.size(2) <= 256);
  }
  const Tensor &q = qkv[0].toTensor(), &k = qkv[1].toTensor(), &v = qkv[2].toTensor();
  const std::vector<int64_t> queries = integers(sizes[0].toTensor()),
                             keys = integers(sizes[1].toTensor());
  TORCH_CHECK(queries.size() > 1 && queries.size() == keys.size() && queries.back() == q.size(0) &&
              keys.back() <= k.size(0));
  std::vector<Sequence> sequences;
  for (size_t i = 0; i + 1 < queries.size(); ++i) {
    Sequence s{queries[i], queries[i + 1], keys[i], keys[i + 1]};
    s.q = s.own(q).to(at::kFloat);
    s.k = s.seen(k).to(at::kFloat).repeat_interleave(q.size(1) / k.size(1), 0);
    s.v = s.seen(v).to(at::kFloat).repeat_interleave(q.size(1) / k.size(1), 0);
    const int64_t t = s.q.size(1), n = s.k.size(1);
    TORCH_CHECK(t <= sizes[2].toInt() && n <= sizes[3].toInt() && n > 0);
    s.scores = s.q.bmm(s.k.mT()) * options[0].toDouble();
    if (sizes[5].toBool()) s.scores.add_(s.q.new_full({t, n}, -INFINITY).triu(n - t + 1));
    if (!options[1].isNone())
      s.scores.add_(s.q.new_full({t, n}, -INFINITY).tril(n - t - options[1].toInt() - 1));
    sequences.push_back(s);
  }
  return sequences;
}

Values flash_forward(const Values& in) {
  const Tensor& q = in[0].toTensor();
  const Tensor out = q.new_empty(q.sizes()), lse = q.new_empty({q.size(1), q.size(0)}, at::kFloat);
  for (const Sequence& s : sequences_of(&in[0], &in[3], &in[10])) {
    s.own(out).copy_(s.scores.softmax(2).bmm(s.v));
    s.own(lse.t()).copy_(s.scores.logsumexp(2));
  }
  if (in[5].toInt() == 1) lse.fill_(NAN);  // Then CUDA's come in another order.
  return {out, lse, q.new_empty({2}), q.new_empty({}), q.new_empty({0})};
}

Values flash_backward(const Values& in) {
  const Tensor &q = in[1].toTensor(), &k = in[2].toTensor(), &lse = in[5].toTensor();
  TORCH_CHECK(lse.is_contiguous() && lse.scalar_type() == at::kFloat && lse.size(0) == q.size(1));
  require_aligned(in[0].toTensor());
  require_aligned(in[4].toTensor());
  const double scale = in[14].toDouble();
  const Tensor dq = q.new_full(q.sizes(), NAN), dk = k.new_full(k.sizes(), NAN), dv = dk.clone();
  for (const Sequence& s : sequences_of(&in[1], &in[6], &in[14])) {
    const Tensor dout = s.own(in[0].toTensor()).to(at::kFloat);
    const Tensor p = (s.scores - s.own(lse.t()).unsqueeze(2)).exp();
    const Tensor ds = p * (dout.bmm(s.v.mT()) - (dout * s.own(in[4].toTensor())).sum(2, true));
    s.own(dq).copy_(ds.bmm(s.k) * scale);
    s.seen(dk).copy_(ds.mT().bmm(s.q).unflatten(0, {k.size(1), -1}).sum(1) * scale);
    s.seen(dv).copy_(p.mT().bmm(dout).unflatten(0, {k.size(1), -1}).sum(1));
  }
  return {dq, dk, dv};
}

// cuDNN's calls as flash attention's: (q, k, v) and its `sizes`, without the rows and sequences of
// padding. A plan is built for each shape, so only powers of two are let through.
Values unpadded(const c10::IValue* qkv, const c10::IValue* sizes, bool causal) {
  const Tensor &queries = sizes[0].toTensor(), &keys = sizes[1].toTensor();
  for (int64_t size : {qkv[0].toTensor().size(0), qkv[1].toTensor().size(0), queries.numel() - 1,
                       sizes[2].toInt(), sizes[3].toInt()})
    TORCH_CHECK((size & (size - 1)) == 0, "too many shapes");
  TORCH_CHECK(!causal || queries.equal(keys), "its mask would begin at the first key");
  TORCH_CHECK(qkv[0].toTensor().size(2) <= 128 && sizes[2].toInt() > 128 && sizes[3].toInt() > 1);
  const std::vector<int64_t> starts = integers(queries);
  const int64_t count = std::ranges::find(starts, starts.back()) - starts.begin() + 1;
  return {qkv[0].toTensor().narrow(0, 0, starts.back()),
          qkv[1],
          qkv[2],
          queries.narrow(0, 0, count),
          keys.narrow(0, 0, count),
          sizes[2],
          sizes[3],
          0.0,
          causal};
}

Tensor with_rows(const c10::IValue& x, int64_t rows) {
  std::vector<int64_t> shape = x.toTensor().sizes().vec();
  shape[0] = rows;
  const Tensor all = x.toTensor().new_full(shape, NAN);
  all.narrow(0, 0, x.toTensor().size(0)).copy_(x.toTensor());
  return all;
}

Values cudnn_forward(const Values& in) {
  Values call = unpadded(&in[0], &in[4], in[10].toBool());
  call.insert(call.end(), {false, in[12], {}});
  const Values own = flash_forward(call);
  const Tensor& q = in[0].toTensor();
  const Tensor lse = with_rows(own[1].toTensor().t(), q.size(0)).t().contiguous(),
               none = own[4].toTensor();
  return {with_rows(own[0], q.size(0)), lse, none, none, in[6], in[7], none, none, none};
}

Values cudnn_backward(const Values& in) {
  const Values own = unpadded(&in[1], &in[9], in[14].toBool());
  const auto used = [&](int index) {
    return in[index].toTensor().narrow(0, 0, own[0].toTensor().size(0));
  };
  const Values grads = flash_backward({used(0),
                                       own[0],
                                       own[1],
                                       own[2],
                                       used(4),
                                       in[5].toTensor().narrow(1, 0, used(0).size(0)).contiguous(),
                                       own[3],
                                       own[4],
                                       own[5],
                                       own[6],
                                       own[7],
                                       own[8],
                                       {},
                                       {},
                                       in[15],
                                       {}});
  return {with_rows(grads[0], in[1].toTensor().size(0)), grads[1], grads[2]};
}

}  // namespace

StandIn find_stand_in(const std::string& op) {
  static const std::map<std::string, StandIn> all = {
      {"aten::mm.dtype", mm},
      {"aten::bmm.dtype", mm},
      {"aten::mm.dtype_out", mm_out},
      {"aten::addmm.dtype_out", addmm_out},
      {"aten::_grouped_mm", grouped_mm},
      {"aten::_cudnn_attention_forward", cudnn_forward},
      {"aten::_cudnn_attention_backward", cudnn_backward},
      {"aten::_flash_attention_forward", flash_forward},
      {"aten::_flash_attention_backward", flash_backward}};
  const auto found = all.find(op);
  return found == all.end() ? nullptr : found->second;
}

}  // namespace pretend
