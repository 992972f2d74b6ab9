// The wire format, which docs/internals/channels.md describes in full.
//
//   stream = preamble frame*
//   frame  = Header, a PartEntry for each part, the bytes of the parts that have no place
#pragma once

#include <cstddef>
#include <cstdint>

#include "channel/part.h"

namespace treadle::channel {

inline constexpr uint8_t kWireVersion = 1;
inline constexpr char kPreamble[8] = {'t', 'r', 'e', 'a', 'd', 'l', 'e', kWireVersion};

inline constexpr size_t kMaxParts = 1024;
// Every frame but a message is held to this, and so is all that a stranger can send.
inline constexpr size_t kMaxControlBytes = 16 << 10;

enum class Kind : uint8_t { challenge = 1, hello, welcome, message, pulse, goodbye };

inline constexpr uint8_t kWantsAck = 1;  // the sender is waiting for it
inline constexpr uint8_t kWantsReply = 2;

struct Header {
  Kind kind = Kind::pulse;
  uint8_t flags = 0;
  uint16_t reserved = 0;
  uint32_t parts = 0;
  uint64_t sequence = 0;  // of a message, from 0 in each direction
  uint64_t reply_to = 0;  // the sequence of the request that a reply answers
  uint64_t ack = 0;       // how many messages this end has received
  uint64_t credit = 0;    // the peer may start a message while its earlier ones cost less than this
};
static_assert(sizeof(Header) == 40);

struct PartEntry {
  uint64_t size = 0;
  uint64_t place = 0;  // in shared memory; 0 if the bytes follow
};
static_assert(sizeof(PartEntry) == 16);

struct Frame {
  Header header;
  Message message;
};

}  // namespace treadle::channel
