#include "distributed/collectives.h"

namespace treadle {
namespace {

// Each tensor is `runs` equal runs. In a message, [runs, width], the tensors' runs lie side by
// side.
class Packing {
 public:
  Packing(int64_t runs, Arena& arena) : runs_(runs), arena_(arena) {}

  Tensor pack(std::span<const Tensor> tensors, bool must_copy) const {
    if (tensors.size() == 1 && !must_copy) return by_run(tensors[0]);
    int64_t width = 0;
    for (const Tensor& x : tensors) width += x.numel() / runs_;
    const Tensor message = arena_.allocate({runs_, width}, tensors[0].scalar_type());
    int64_t at = 0;
    for (const Tensor& x : tensors) {
      message.narrow(1, at, x.numel() / runs_).copy_(by_run(x));
      at += x.numel() / runs_;
    }
    return message;
  }

  std::vector<Tensor> unpack(const Tensor& message, const std::vector<Shape>& shapes) const {
    std::vector<Tensor> tensors;
    int64_t at = 0;
    for (const Shape& shape : shapes) {
      Tensor x = by_run(message).narrow(1, at, element_count(shape) / runs_);
      at += x.size(1);
      if (!x.is_contiguous()) x = arena_.allocate(x.sizes().vec(), x.scalar_type()).copy_(x);
      tensors.push_back(x.view(shape));
    }
    return tensors;
  }

 private:
  Tensor by_run(const Tensor& x) const { return x.view({runs_, x.numel() / runs_}); }

  int64_t runs_;
  Arena& arena_;
};

// Into the first row.
Tensor sum_in_order(const Tensor& terms) {
  Tensor sum = terms[0];
  for (int64_t member = 1; member < terms.size(0); ++member) sum.add_(terms[member]);
  return sum;
}

std::vector<int64_t> byte_counts(const Tensor& rows, const Tensor& x) {
  auto row_bytes = static_cast<int64_t>(x.element_size());
  for (int64_t size : x.sizes().slice(1)) row_bytes *= size;
  std::vector<int64_t> counts;
  const Tensor host_rows = to_host(rows);
  for (int32_t count : elements<int32_t>(host_rows)) counts.push_back(count * row_bytes);
  return counts;
}

void await(Transfer transfer, const ops::Collective& op) {
  transfer.wait_or_name([&] { return std::string(op.name()) + " over " + op.groups->label; });
}

// From here on, the bytes that a sum moves cost more than a second round does.
constexpr size_t kLargeBytes = size_t{1} << 16;

// Each member sums a run of `own`, and the sums are gathered. Returns what waits for them.
std::function<Tensor()> start_sum_by_runs(const ops::Collective& op, const Tensor& own,
                                          const World& world, Arena& arena) {
  const Ranks& ranks = op.groups->group_of(world.rank());
  const int64_t members = std::ssize(ranks), count = own.numel();
  const Shape shape = {members, replica_length(count, members)};
  const Tensor sums = arena.allocate(shape, own.scalar_type());
  const Tensor terms = arena.allocate(shape, own.scalar_type());
  sums.flatten().slice(0, 0, count).copy_(own.flatten());
  sums.flatten().slice(0, count).zero_();
  return [=, &op, &ranks, &world, transfer = world.all_to_all(ranks, terms, sums)]() mutable {
    await(std::move(transfer), op);
    await(world.all_gather(ranks, sums, sum_in_order(terms)), op);
    return sums.flatten().slice(0, 0, count);
  };
}

}  // namespace

Arrival start_collective(const ops::Collective& op, std::span<const Tensor> in,
                         std::span<const OutputSlot> out, const World& world, Arena& arena) {
  const Ranks& ranks = op.groups->group_of(world.rank());
  const int64_t members = std::ssize(ranks);
  const at::ScalarType dtype = in[0].scalar_type();
  const Packing whole(1, arena), by_member(members, arena);

  std::vector<Shape> shapes;
  size_t bytes = 0;
  for (const OutputSlot& slot : out) shapes.push_back(slot.shape);
  for (const Tensor& x : in) bytes += x.nbytes();
  const bool in_order = arena.device().is_cpu();
  if (dynamic_cast<const ops::AllReduce*>(&op) && in_order && members > 2 && bytes >= kLargeBytes) {
    return [=, sum = start_sum_by_runs(op, whole.pack(in, /*must_copy=*/false), world, arena)] {
      return whole.unpack(sum(), shapes);
    };
  }

  Transfer transfer;
  Tensor message;
  bool holds_terms = false;
  const bool gathers = dynamic_cast<const ops::AllGather*>(&op);
  if (dynamic_cast<const ops::AllToAll*>(&op)) {
    message = arena.allocate(out[0].shape, dtype);
    transfer = in.size() == 1 ? world.all_to_all(ranks, message, in[0])
                              : world.all_to_all(ranks, message, in[0], byte_counts(in[2], in[0]),
                                                 byte_counts(in[1], in[0]));
  } else if (dynamic_cast<const ops::ReduceScatter*>(&op)) {
    const Tensor terms = by_member.pack(in, /*must_copy=*/false);
    holds_terms = in_order;  // Gloo's own moves as much as a whole all-reduce.
    message = arena.allocate({holds_terms ? members : 1, terms.size(1)}, dtype);
    transfer = holds_terms ? world.all_to_all(ranks, message, terms)
                           : world.reduce_scatter(ranks, message, terms);
  } else if (gathers || (in_order && members > 2)) {
    const Tensor own = whole.pack(in, /*must_copy=*/false);
    message = arena.allocate({members, own.numel()}, dtype);
    transfer = world.all_gather(ranks, message, own);
    holds_terms = !gathers;
  } else {
    message = whole.pack(in, /*must_copy=*/true);  // Two terms have one sum in either order.
    transfer = world.all_reduce(ranks, message);
  }

  return [=, &op, packing = gathers ? by_member : whole]() mutable {
    await(std::move(transfer), op);
    return packing.unpack(holds_terms ? sum_in_order(message) : message, shapes);
  };
}

}  // namespace treadle
