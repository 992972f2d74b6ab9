#include <gmock/gmock.h>

#include "channel/support.h"

namespace treadle::channel {
namespace {

using testing::HasSubstr;
using namespace std::string_view_literals;

struct Stop {
  static constexpr std::string_view kName = "Stop";
  static constexpr std::tuple<> kFields{};
};

struct Everything {
  bool flag = false;
  std::vector<float> numbers;
  std::optional<std::string> name;
  std::vector<std::variant<Stop, Note>> items;

  static constexpr std::string_view kName = "Everything";
  static constexpr std::tuple kFields{&Everything::flag, &Everything::numbers, &Everything::name,
                                      &Everything::items};
};

TEST(Codec, SignatureSpellsTheLayout) {
  EXPECT_EQ((channel_signature<Everything, uint16_t>()),
            "Everything(bool,[f32],<str|none>,[<Stop()|Note(i64,i64,part)>])->u16");
}

TEST(Codec, WritesTheDocumentedBytesAndLeavesPartsWhereTheyLie) {
  const Part payload = pattern(100);
  const Message message = encode(Everything{true, {1.0F}, "hi", {Stop{}, Note{2, -1, payload}}});
  ASSERT_EQ(message.size(), 2U);
  EXPECT_EQ(message[0].view(),
            "\1"
            "\1\0\0\0\0\0\0\0\0\0\x80\x3f"
            "\0\2\0\0\0\0\0\0\0hi"
            "\2\0\0\0\0\0\0\0"
            "\0\0"
            "\1\2\0\0\0\0\0\0\0\xff\xff\xff\xff\xff\xff\xff\xff"sv);

  const auto back = decode<Everything>(message);
  EXPECT_TRUE(back.flag);
  EXPECT_EQ(back.numbers, std::vector{1.0F});
  EXPECT_EQ(back.name, "hi");
  ASSERT_EQ(back.items.size(), 2U);
  EXPECT_EQ(std::get<Note>(back.items[1]).index, -1);
  EXPECT_EQ(std::get<Note>(back.items[1]).payload.data(), payload.data());
}

TEST(Codec, ReadsAListOfBytesFromAPart) {
  Encoder out;
  out.bytes_in_part(Part::own(std::string("ab")));
  const Message message = std::move(out).finish();
  EXPECT_EQ(message[0].view(), std::string(8, '\xff'));
  EXPECT_EQ(decode<std::vector<uint8_t>>(message), (std::vector<uint8_t>{'a', 'b'}));
  EXPECT_EQ(reason_of([&] { decode<std::vector<uint8_t>>({message[0]}); }), Reason::malformed);
  EXPECT_EQ(reason_of([&] { decode<std::vector<float>>(message); }), Reason::malformed);
}

TEST(Codec, RefusesEveryTruncationAndAnySurplus) {
  const Message whole = encode(Everything{true, {1, 2}, std::nullopt, {Note{}}});
  const std::string fields(whole[0].view());
  const auto verdict = [](const Message& message) {
    return reason_of([&] { decode<Everything>(message); });
  };
  EXPECT_EQ(verdict(whole), std::nullopt);
  for (size_t size = 0; size < fields.size(); ++size) {
    EXPECT_EQ(verdict({Part::own(fields.substr(0, size)), {}}), Reason::malformed) << size;
  }
  EXPECT_EQ(verdict({Part::own(fields + "x"), {}}), Reason::malformed);
  EXPECT_EQ(verdict({whole[0]}), Reason::malformed);
  EXPECT_EQ(verdict({whole[0], {}, {}}), Reason::malformed);
  EXPECT_EQ(verdict({}), Reason::malformed);
}

TEST(Codec, RefusesFalseCountsAndChoices) {
  EXPECT_EQ(reason_of([] { decode<std::vector<double>>(encode(uint64_t{1} << 61)); }),
            Reason::malformed);
  EXPECT_EQ(reason_of([] { decode<std::vector<Stop>>(encode(uint64_t{1} << 40)); }),
            Reason::malformed);
  EXPECT_EQ(reason_of([] { decode<bool>(encode(uint8_t{2})); }), Reason::malformed);
}

TEST(Address, ReadsWhatItWrites) {
  for (const char* text : {"local:7", "shm:rollout", "unix:/run/a:b", "unix:@name",
                           "tcp:127.0.0.1:9000", "tcp:[::1]:9000", "tls:node-3:443"}) {
    EXPECT_EQ(Address::parse(text).str(), text);
  }
}

TEST(Address, DefaultsToLoopback) {
  EXPECT_EQ(Address::parse("tcp").str(), "tcp:127.0.0.1:0");
  EXPECT_EQ(Address::parse("tls::9000").str(), "tls:127.0.0.1:9000");
}

TEST(Address, NamesMistakes) {
  EXPECT_THAT(complaint_of([] { Address::parse("quic:a:1"); }), HasSubstr("names no transport"));
  for (const char* text : {"tcp:host", "tcp:host:65536", "tcp:::1:80", "tcp:host:", "tcp:h:8x"}) {
    EXPECT_THAT(complaint_of([&] { Address::parse(text); }), HasSubstr("HOST:PORT")) << text;
  }
  EXPECT_THAT(complaint_of([] { dial<Note>("tcp"); }), HasSubstr("names no receiver"));
  EXPECT_THAT(complaint_of([] { serve<Note>("unix:/" + std::string(200, 'x')); }),
              HasSubstr("too long"));
}

TEST(Options, AreChecked) {
  EXPECT_THAT(complaint_of([] { serve<Note>("local", {.timeout = 0s}); }), HasSubstr("timeout=0"));
  EXPECT_THAT(complaint_of([] { serve<Note>("local", {.queue_bytes = 0}); }),
              HasSubstr("queue_bytes=0"));
  EXPECT_THAT(complaint_of([] { serve<Note>("tcp", {.tls = Credentials{}}); }),
              HasSubstr("would not use the tls credentials"));
}

}  // namespace
}  // namespace treadle::channel
