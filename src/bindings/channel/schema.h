// Python values to messages and back, in the encoding of channel/codec.h.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <string>
#include <vector>

#include "channel/codec.h"

namespace treadle::channel::python {

namespace py = pybind11;

// One declared type. Decoding makes built-in values and the declared dataclasses, and nothing else.
class Schema {
 public:
  // `type` is a built-in class, a dataclass with its `names`, or None for a union of the children.
  Schema(py::object type, std::vector<Schema> children, std::vector<py::str> names);

  std::string signature() const;
  // Throws TypeError, naming the field.
  Message encode(py::handle value) const;
  py::object decode(const Message& message) const;

 private:
  enum class Kind : uint8_t {
    none,
    boolean,
    integer,
    real,
    text,
    bytes,
    part,
    list,
    either,
    record
  };

  struct Output : Encoder {
    bool lends_bytes;  // They cannot change, so large ones need no copy while parts are to be had.
  };

  bool accepts(py::handle value) const;
  void put(Output& out, py::handle value) const;
  void put_either(Output& out, py::handle value) const;
  void put_record(Output& out, py::handle value) const;
  py::object get(Decoder& in) const;

  py::object type_;
  std::vector<Schema> children_;
  std::vector<py::str> names_;
  Kind kind_ = Kind::record;
};

// A part may be dropped on a thread that must never take the GIL, so the Python buffer behind it
// is set aside. This releases those, and is called on each visit from Python.
void release_dropped_buffers();

void bind_schema(py::module_& module);

}  // namespace treadle::channel::python
