#include "distributed/slices.h"

#include <chrono>

#include "backends/packed.h"
#include "base/stream_copy.h"

namespace treadle {
namespace {

// Copies between `own`, the part's elements in `range`, and the piece's, which have its dtype.
void copy_runs(const Shard& part, const Interval& range, const Tensor& own, const Piece& piece,
               const Tensor& whole, bool to_whole) {
  // Runs of one length at one distance are the rows of a matrix, and take one copy.
  struct Rows {
    int64_t in_whole, in_part, length, count = 1, distance = length;
  };
  std::vector<Rows> all;
  part.for_each_run(range, [&](int64_t in_whole, int64_t in_part, int64_t length) {
    if (all.empty() || all.back().length != length ||
        (all.back().count > 1 &&
         in_whole != all.back().in_whole + all.back().count * all.back().distance)) {
      return all.push_back({in_whole, in_part, length});
    }
    all.back().distance = (in_whole - all.back().in_whole) / all.back().count;
    ++all.back().count;
  });
  const auto size = [&](int64_t count) {
    return is_packed(own) ? byte_size(dtype_of(own), count) : count;
  };
  for (const Rows& rows : all) {
    const auto matrix = [&](const Tensor& x, int64_t first, int64_t distance) {
      return x.as_strided({rows.count, size(rows.length)}, {size(distance), 1},
                          x.storage_offset() + size(first));
    };
    const Tensor a = matrix(own, rows.in_part - range.begin, rows.length);
    const Tensor b = matrix(whole, rows.in_whole - piece.offset, rows.distance);
    to_whole ? b.copy_(a) : a.copy_(b);
  }
}

class Collector {
 public:
  Collector(const ModelDefinition& model, const RankPlacement& placement,
            std::vector<const TensorMap*> sets, bool widens)
      : model_(model), placement_(placement), sets_(std::move(sets)), widens_(widens) {
    for (const ParameterSpec& p : model.parameters) numbers_.emplace(p.name, std::ssize(numbers_));
  }

  // A small parameter comes whole, since each request costs a round trip with several ranks.
  Tensor read(int64_t set, const Piece& piece) {
    if (Clock::now() - told_ > kPatience) tell_all(kStillWorking);
    const int64_t count = element_count(model_.parameters[numbers_.at(piece.parameter)].shape);
    if (count > kSmall || count == piece.count) return gather(set, piece);
    if (recent_.size() > kMaxRecent) recent_.clear();
    Tensor& whole = recent_[{set, piece.parameter}];
    if (!whole.defined()) whole = gather(set, {piece.parameter, 0, count});
    return whole.narrow(0, piece.offset, piece.count);
  }

  void dismiss() { tell_all(kDone); }

  void serve() const {
    const Tensor message = at::empty({4}, at::kLong);
    const std::span<int64_t> request = elements<int64_t>(message);
    for (receive(0, message); request[0] != kDone; receive(0, message)) {
      if (request[0] != kStillWorking) send(0, own(request).to(travels_as(request[1])));
    }
  }

 private:
  // The set, the parameter's number, and an interval of the rank's part.
  using Request = std::vector<int64_t>;
  using Clock = std::chrono::steady_clock;
  static constexpr int64_t kDone = -1;
  // A save may outlast the groups' timeout, and a rank's turn may come last.
  static constexpr int64_t kStillWorking = -2;
  static constexpr std::chrono::seconds kPatience{1};
  static constexpr int64_t kSmall = 1 << 18;
  static constexpr size_t kMaxRecent = 8;

  void tell_all(int64_t word) {
    for (int rank : placement_.everyone) {
      if (rank != 0) send(rank, to_tensor(Request{word, 0, 0, 0}));
    }
    told_ = Clock::now();
  }

  at::ScalarType travels_as(int64_t number) const {
    return widens_ ? at::kFloat : scalar_type(model_.parameters.at(number).dtype);
  }

  Tensor gather(int64_t set, const Piece& piece) const {
    const int64_t number = numbers_.at(piece.parameter);
    const ParameterSpec& parameter = model_.parameters[number];
    const Partition& partition = placement_.partition;
    Tensor whole;
    for (int rank : placement_.everyone) {
      if (!partition.answers_for(parameter, rank)) continue;
      const Shard part = partition.part(parameter, rank);
      const Interval range = part.locate({piece.offset, piece.offset + piece.count}) &
                             partition.share(parameter, rank);
      if (range.size() == 0) continue;
      Tensor data = fetch(rank, {set, number, range.begin, range.end});
      if (range.size() == piece.count) return data;
      if (!whole.defined()) whole = at::empty({piece.count}, travels_as(number));
      copy_runs(part, range, data.type_as(whole), piece, whole, /*to_whole=*/true);
    }
    return whole;
  }

  Tensor own(std::span<const int64_t> request) const {
    const ParameterSpec& parameter = model_.parameters.at(request[1]);
    const int64_t first = placement_.partition.share(parameter, placement_.rank).begin;
    const Tensor& share = sets_.at(request[0])->at(parameter.name);
    const int64_t count = request[3] - request[2];
    const Tensor run = to_host(run_of(share, request[2] - first, count));
    return is_packed(run) ? unpack(run, count) : run;
  }

  Tensor fetch(int rank, const Request& request) const {
    if (rank == 0) return own(request);
    send(rank, to_tensor(request));
    Tensor data = at::empty({request[3] - request[2]}, travels_as(request[1]));
    receive(rank, data);
    return data;
  }

  void send(int peer, const Tensor& x) const {
    placement_.world.send(placement_.everyone, peer, x).wait_or_name([&] { return subject(peer); });
  }
  void receive(int peer, const Tensor& x) const {
    placement_.world.receive(placement_.everyone, peer, x).wait_or_name([&] {
      return subject(peer);
    });
  }
  static std::string subject(int peer) {
    return fmt::format("collecting tensors with rank {}", peer);
  }

  const ModelDefinition& model_;
  const RankPlacement& placement_;
  std::vector<const TensorMap*> sets_;
  bool widens_;
  Clock::time_point told_ = Clock::now();
  std::map<std::string, int64_t> numbers_;
  std::map<std::pair<int64_t, std::string>, Tensor> recent_;
};

}  // namespace

Slices::Slices(const ModelDefinition& model, const RankPlacement& placement, Extent extent,
               const TensorMap& tensors) {
  for (const ParameterSpec& parameter : model.parameters) {
    const auto found = tensors.find(parameter.name);
    if (found == tensors.end()) continue;
    const Interval kept = extent == Extent::held
                              ? placement.partition.held(parameter, placement.rank)
                              : placement.partition.share(parameter, placement.rank);
    slices_.emplace(parameter.name, Slice{placement.partition.part(parameter, placement.rank), kept,
                                          found->second.flatten(), parameter.dtype});
  }
}

Tensor Slices::Slice::at(const Interval& own) const {
  return run_of(flat, own.begin - kept.begin, own.size());
}

Tensor Slices::Slice::pick(const Piece& piece, Tensor data) const {
  if (dtype == DType::nf4 && !is_packed(data)) data = quantize_nf4(data);
  if (is_packed(data) && !is_packed(flat)) data = unpack(data, piece.count);
  const Interval own = locate(piece);
  if (own.size() == piece.count) return data;
  Tensor picked = data.new_empty({is_packed(data) ? byte_size(dtype, own.size()) : own.size()});
  copy_runs(part, own, picked, piece, data, /*to_whole=*/false);
  return picked;
}

bool Slices::touches(const Piece& piece) const {
  const auto found = slices_.find(piece.parameter);
  return found != slices_.end() && found->second.locate(piece).size() > 0;
}

void Slices::write(const Piece& piece, const Tensor& data) const {
  if (!touches(piece)) return;
  const Slice& slice = slices_.at(piece.parameter);
  const Tensor to = slice.at(slice.locate(piece)), from = slice.pick(piece, data);
  if (to.is_cpu() && from.is_cpu() && to.dtype() == from.dtype() && to.sizes() == from.sizes() &&
      to.is_contiguous() && from.is_contiguous() && to.numel() > 0) {
    stream_copy(to.data_ptr(), from.data_ptr(), to.nbytes());
  } else {
    to.copy_(from);
  }
}

void Slices::read(const Piece& piece, const Tensor& data) const {
  if (!touches(piece)) return;
  const Slice& slice = slices_.at(piece.parameter);
  const Interval own = slice.locate(piece);
  copy_runs(slice.part, own, slice.at(own), piece, data, /*to_whole=*/true);
}

bool Slices::equals(const Piece& piece, const Tensor& data) const {
  if (!touches(piece)) return true;
  const Slice& slice = slices_.at(piece.parameter);
  return to_host(slice.at(slice.locate(piece)))
      .equal(slice.pick(piece, data).to(slice.flat.dtype()));
}

TensorMap shares_of(const ModelDefinition& model, const RankPlacement& placement,
                    const TensorMap& parts) {
  TensorMap shares;
  for (const ParameterSpec& parameter : model.parameters) {
    const auto found = parts.find(parameter.name);
    if (found == parts.end()) continue;
    const Interval share = placement.partition.share(parameter, placement.rank);
    const Interval held = placement.partition.held(parameter, placement.rank);
    shares[parameter.name] =
        run_of(found->second.flatten(), share.begin - held.begin, share.size());
  }
  return shares;
}

void collect(const ModelDefinition& model, const RankPlacement& placement,
             const std::vector<const TensorMap*>& sets,
             const std::function<void(const std::vector<PieceReader>&)>& work, bool widens) {
  Collector collector(model, placement, sets, widens);
  if (placement.rank != 0) return collector.serve();
  std::vector<PieceReader> readers;
  readers.reserve(sets.size());
  for (int64_t set = 0; set < std::ssize(sets); ++set) {
    readers.emplace_back(
        [&collector, set](const Piece& piece) { return collector.read(set, piece); });
  }
  try {
    work(readers);
  } catch (const InputError&) {
    collector.dismiss();  // A full disk leaves the ranks in step.
    throw;
  }
  collector.dismiss();
}

}  // namespace treadle
