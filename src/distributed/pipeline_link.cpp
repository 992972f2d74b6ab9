#include "distributed/pipeline_link.h"

#include "base/round_up.h"

namespace treadle {
namespace {

constexpr int64_t kAlignment = 64;
constexpr int64_t kMaxHeaderBytes = int64_t{1} << 28;

// Where each tensor begins in the message, and then its length. No message is empty, so that every
// receive shows how far the peer has come.
std::vector<int64_t> offsets_of(const Header& header) {
  std::vector<int64_t> offsets;
  int64_t end = 0;
  for (const auto& [dtype, shape] : header.tensors) {
    offsets.push_back(round_up(end, kAlignment));
    end = offsets.back() + element_count(shape) * dtype_bytes(dtype);
  }
  offsets.push_back(std::max<int64_t>(end, 1));
  return offsets;
}

std::vector<Tensor> tensors_in(const Tensor& message, const Header& header) {
  const std::vector<int64_t> offsets = offsets_of(header);
  std::vector<Tensor> tensors;
  for (const auto& [dtype, shape] : header.tensors) {
    const int64_t bytes = element_count(shape) * dtype_bytes(dtype);
    tensors.push_back(
        message.narrow(0, offsets[tensors.size()], bytes).view(scalar_type(dtype)).view(shape));
  }
  return tensors;
}

std::string_view text_of(const Tensor& bytes) {
  return {static_cast<const char*>(bytes.data_ptr()), bytes.nbytes()};
}

std::string_view line_at(std::string_view text, size_t place) {
  const size_t begin = text.substr(0, place).rfind('\n') + 1;
  return begin == text.size() ? "nothing more" : text.substr(begin, text.find('\n', begin) - begin);
}

}  // namespace

std::string Header::subject() const {
  return fmt::format("the {} for stage {}, micro-batch {}",
                     pass == Pass::forward ? "activations" : "gradients", stage, micro_batch);
}

std::string Header::str() const {
  std::string text = subject() + ":";
  for (const auto& [dtype, shape] : tensors)
    text += " " + std::string(dtype_name(dtype)) + to_string(shape);
  return text;
}

PipelineLink::PipelineLink(const World& world, const Ranks& pipeline, int peer,
                           std::vector<Header> headers, Device device)
    : world_(&world),
      pipeline_(&pipeline),
      peer_(peer),
      headers_(std::move(headers)),
      arena_(Arena::shared(device)) {}

void PipelineLink::agree(std::map<int, PipelineLink>& links) {
  struct Exchange {
    const PipelineLink* link;
    Tensor ours, theirs;
  };
  const auto swap = [](const std::vector<Exchange>& round) {
    std::vector<std::pair<int, Transfer>> posted;
    for (const auto& [link, ours, theirs] : round) {
      const World& world = *link->world_;
      const int peer = link->peer_;
      for (bool sends : {world.rank() < peer, world.rank() > peer}) {
        posted.emplace_back(peer, sends ? world.send(*link->pipeline_, peer, ours)
                                        : world.receive(*link->pipeline_, peer, theirs));
      }
    }
    for (auto& [peer, transfer] : posted) {
      transfer.wait_or_name(
          [with = peer] { return fmt::format("exchanging headers with rank {}", with); });
    }
  };

  std::vector<Exchange> lengths, texts;
  for (const auto& [place, link] : links) {
    std::string text;
    for (const Header& header : link.headers_) text += header.str() + "\n";
    texts.push_back({&link, to_tensor(std::vector<uint8_t>(text.begin(), text.end())), {}});
    lengths.push_back(
        {&link, at::full({1}, std::ssize(text), at::kLong), at::empty({1}, at::kLong)});
  }
  swap(lengths);
  for (size_t i = 0; i < texts.size(); ++i) {
    const auto length = lengths[i].theirs.item<int64_t>();
    if (length < 0 || length > kMaxHeaderBytes) {
      throw CommunicationError("rank {} announces {} bytes of headers", texts[i].link->peer_,
                               length);
    }
    texts[i].theirs = at::empty({length}, at::kByte);
  }
  swap(texts);
  for (const auto& [link, ours, theirs] : texts) link->compare(text_of(ours), text_of(theirs));
  for (const auto& [place, link] : links)
    link.world_->introduce(*link.pipeline_, link.peer_, link.arena_->device());
}

void PipelineLink::compare(std::string_view ours, std::string_view theirs) const {
  if (ours == theirs) return;
  const size_t place = std::ranges::mismatch(ours, theirs).in1 - ours.begin();
  throw CommunicationError(
      "rank {} expects {}, but rank {} expects {}; all ranks need the same rows", world_->rank(),
      line_at(ours, place), peer_, line_at(theirs, place));
}

void PipelineLink::send(const std::vector<Tensor>& tensors) {
  const Header& header = headers_.at(posted_.size());
  const bool goes_alone = tensors.size() == 1 && tensors[0].numel() > 0;
  const Tensor message =
      goes_alone ? tensors[0] : arena_->allocate({offsets_of(header).back()}, at::kByte);
  if (!goes_alone) {
    const std::vector<Tensor> places = tensors_in(message, header);
    for (size_t i = 0; i < places.size(); ++i) places[i].copy_(tensors.at(i));
  }
  posted_.push_back({world_->send(*pipeline_, peer_, message), {}});
}

size_t PipelineLink::receive() {
  const Tensor message =
      arena_->allocate({offsets_of(headers_.at(posted_.size())).back()}, at::kByte);
  posted_.push_back({world_->receive(*pipeline_, peer_, message), message});
  return posted_.size() - 1;
}

// The peer posts in the same order, so waiting for what came before costs nothing, and frees it.
std::vector<Tensor> PipelineLink::take(size_t number) {
  const Tensor message = std::exchange(posted_.at(number).received, {});
  wait_for(number + 1);
  return tensors_in(message, headers_[number]);
}

void PipelineLink::wait_for(size_t count) {
  for (; completed_ < count; ++completed_) {
    posted_.at(completed_).transfer.wait_or_name([&] {
      return fmt::format("exchanging {} with rank {}", headers_[completed_].subject(), peer_);
    });
  }
}

}  // namespace treadle
