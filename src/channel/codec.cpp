#include "channel/codec.h"

#include "channel/error.h"

namespace treadle::channel {
namespace {

// In place of a length, it says that the bytes are the message's next part.
constexpr std::string_view kInPart = "\xff\xff\xff\xff\xff\xff\xff\xff";

}  // namespace

void Encoder::bytes_in_part(Part bytes) {
  fields_.append(kInPart);
  part(std::move(bytes));
}

void Encoder::text(std::string_view text) {
  count(text.size());
  fields_.append(text);
}

Message Encoder::finish() && {
  if (!fields_.empty()) message_.front() = Part::own(std::move(fields_));
  return std::move(message_);
}

Decoder::Decoder(const Message& message) : message_(message) {
  if (message.empty()) throw ChannelError(Reason::malformed, "a message has no parts");
  fields_ = message.front().view();
}

std::string_view Decoder::raw(size_t size) {
  if (size > fields_.size()) throw ChannelError(Reason::malformed, "a message ends inside a field");
  const std::string_view bytes = fields_.substr(0, size);
  fields_.remove_prefix(size);
  return bytes;
}

size_t Decoder::count() {
  const auto count = number<uint64_t>();
  if (count > fields_.size() + message_.size() - next_part_) {
    throw ChannelError(Reason::malformed, "a length of {} exceeds its message", count);
  }
  return count;
}

std::string_view Decoder::bytes() {
  if (!fields_.starts_with(kInPart)) return text();
  fields_.remove_prefix(kInPart.size());
  return part().view();
}

size_t Decoder::choice(size_t choices) {
  const size_t choice = number<uint8_t>();
  if (choice >= choices) {
    throw ChannelError(Reason::malformed, "a field holds choice {} of {}", choice, choices);
  }
  return choice;
}

const Part& Decoder::part() {
  if (next_part_ == message_.size()) {
    throw ChannelError(Reason::malformed, "a message has too few parts");
  }
  return message_[next_part_++];
}

void Decoder::finish() const {
  if (!fields_.empty() || next_part_ != message_.size()) {
    throw ChannelError(Reason::malformed, "a message holds more than its type does");
  }
}

}  // namespace treadle::channel
