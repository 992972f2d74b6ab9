// Rows and losses as bytes, in which they travel to the other processes of a run.

#include "bindings/bindings.h"
#include "channel/codec.h"
#include "objectives/loss.h"

namespace treadle::channel {

template <typename Enum>
requires std::is_enum_v<Enum>
struct Codec<Enum> {
  static void put(Encoder& out, Enum value) { out.number(value); }
  static Enum get(Decoder& in) { return in.number<Enum>(); }
};

}  // namespace treadle::channel

namespace treadle::bindings {

void bind_serial_form(py::module_& m) {
  using Serializable =
      std::variant<std::vector<Example>, std::vector<Group>, std::vector<Pair>, Loss>;
  m.def("can_serialize", [](const py::handle& value) {
    const bool is_empty = py::isinstance<py::sequence>(value) && py::len(value) == 0;
    return !is_empty && py::detail::make_caster<Serializable>().load(value, /*convert=*/false);
  });
  m.def("serialize", [](const Serializable& value) {
    const channel::Part bytes = channel::encode(value).at(0);
    return py::bytes(bytes.data(), bytes.size());
  });
  m.def("deserialize", [](const py::bytes& bytes) {
    const std::string_view view = bytes;
    return channel::decode<Serializable>({channel::Part(nullptr, view.data(), view.size())});
  });
}

}  // namespace treadle::bindings
