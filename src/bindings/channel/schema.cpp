#include "bindings/channel/schema.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <memory>
#include <mutex>

#include "channel/buffer_pool.h"
#include "channel/error.h"
#include "channel/frame.h"

namespace treadle::channel::python {
namespace {

constexpr size_t kLentFrom = 32 << 10;

struct DroppedBuffers {
  std::mutex mutex;
  std::vector<std::unique_ptr<Py_buffer>> buffers;
};

// Never destroyed: a channel's thread may outlive the static destructors.
DroppedBuffers& dropped() {
  static auto* const kDropped = new DroppedBuffers;
  return *kDropped;
}

Part borrow(py::handle value) {
  auto view = std::make_unique<Py_buffer>();
  if (PyObject_GetBuffer(value.ptr(), view.get(), PyBUF_SIMPLE) != 0) {
    PyErr_Clear();
    throw py::type_error("a part must be contiguous in memory");
  }
  const std::shared_ptr<Py_buffer> owner(view.release(), [](Py_buffer* buffer) {
    const std::lock_guard lock(dropped().mutex);
    dropped().buffers.emplace_back(buffer);
  });
  return {owner, owner->buf, static_cast<size_t>(owner->len)};
}

py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

py::object copy_to_bytes(std::string_view from) {
  py::object bytes = checked(PyBytes_FromStringAndSize(nullptr, std::ssize(from)));
  prefer_huge_pages(PyBytes_AS_STRING(bytes.ptr()), from.size());
  from.copy(PyBytes_AS_STRING(bytes.ptr()), from.size());
  return bytes;
}

std::string name_of(py::handle type) { return py::str(type.attr("__name__")); }

// NumPy's scalars count as numbers; its arrays, which offer the same conversions, do not.
bool is_scalar(PyObject* value) { return !PyBool_Check(value) && PySequence_Check(value) == 0; }

}  // namespace

void release_dropped_buffers() {
  std::vector<std::unique_ptr<Py_buffer>> buffers;
  {
    const std::lock_guard lock(dropped().mutex);
    buffers.swap(dropped().buffers);
  }
  for (const auto& buffer : buffers) PyBuffer_Release(buffer.get());
}

Schema::Schema(py::object type, std::vector<Schema> children, std::vector<py::str> names)
    : type_(std::move(type)), children_(std::move(children)), names_(std::move(names)) {
  const std::pair<const void*, Kind> built_in[] = {
      {Py_TYPE(Py_None), Kind::none},   {&PyBool_Type, Kind::boolean},
      {&PyLong_Type, Kind::integer},    {&PyFloat_Type, Kind::real},
      {&PyUnicode_Type, Kind::text},    {&PyBytes_Type, Kind::bytes},
      {&PyMemoryView_Type, Kind::part}, {&PyList_Type, Kind::list},
      {Py_None, Kind::either}};
  for (const auto& [known, kind] : built_in) {
    if (type_.ptr() == known) kind_ = kind;
  }
  if ((kind_ == Kind::list && children_.size() != 1) ||
      (kind_ == Kind::either && children_.size() > 256) ||
      (kind_ == Kind::record && children_.size() != names_.size())) {
    throw py::value_error("a schema has the wrong number of children");
  }
}

std::string Schema::signature() const {
  std::string inner;
  for (const Schema& child : children_) {
    if (!inner.empty()) inner += kind_ == Kind::either ? '|' : ',';
    inner += child.signature();
  }
  switch (kind_) {
    case Kind::none: return Codec<std::monostate>::signature();
    case Kind::boolean: return Codec<bool>::signature();
    case Kind::integer: return Codec<int64_t>::signature();
    case Kind::real: return Codec<double>::signature();
    case Kind::text: return Codec<std::string>::signature();
    case Kind::bytes: return Codec<std::vector<uint8_t>>::signature();
    case Kind::part: return Codec<Part>::signature();
    case Kind::list: return "[" + inner + "]";
    case Kind::either: return "<" + inner + ">";
    case Kind::record: break;
  }
  return name_of(type_) + "(" + inner + ")";
}

Message Schema::encode(py::handle value) const {
  const auto encoded = [&](bool lends_bytes) {
    Output out{{}, lends_bytes};
    put(out, value);
    return std::move(out).finish();
  };
  Message message = encoded(true);
  if (message.size() > kMaxParts) return encoded(false);
  return message;
}

py::object Schema::decode(const Message& message) const {
  Decoder in(message);
  py::object value = get(in);
  in.finish();
  return value;
}

bool Schema::accepts(py::handle value) const {
  if (py::type::handle_of(value).is(type_)) return true;
  PyObject* object = value.ptr();
  switch (kind_) {
    case Kind::integer: return PyIndex_Check(object) != 0 && is_scalar(object);
    case Kind::real: return PyNumber_Check(object) != 0 && is_scalar(object);
    case Kind::text: return PyUnicode_Check(object);
    case Kind::part: return PyObject_CheckBuffer(object) != 0;
    case Kind::list: return PyList_Check(object) || PyTuple_Check(object);
    // Not a dataclass's subclass either, which would lose its own fields on the way.
    default: return false;
  }
}

void Schema::put(Output& out, py::handle value) const {
  if (kind_ == Kind::either) return put_either(out, value);
  if (!accepts(value)) {
    throw py::type_error("expected " + name_of(type_) + ", not " +
                         name_of(py::type::handle_of(value)));
  }
  switch (kind_) {
    case Kind::none: return Codec<std::monostate>::put(out, {});
    case Kind::boolean: return Codec<bool>::put(out, value.ptr() == Py_True);
    case Kind::integer: {
      int overflow = 0;
      const int64_t number =
          PyLong_AsLongLongAndOverflow(checked(PyNumber_Index(value.ptr())).ptr(), &overflow);
      if (overflow != 0) throw py::type_error("an int must fit in 64 bits");
      return out.number(number);
    }
    case Kind::real:
      return out.number(PyFloat_AS_DOUBLE(checked(PyNumber_Float(value.ptr())).ptr()));
    case Kind::text: {
      Py_ssize_t size = 0;
      const char* text = PyUnicode_AsUTF8AndSize(value.ptr(), &size);
      if (text == nullptr) throw py::error_already_set();
      return out.text({text, static_cast<size_t>(size)});
    }
    case Kind::bytes: {
      const std::string_view bytes(PyBytes_AS_STRING(value.ptr()), PyBytes_GET_SIZE(value.ptr()));
      if (out.lends_bytes && bytes.size() >= kLentFrom) return out.bytes_in_part(borrow(value));
      return out.text(bytes);
    }
    case Kind::part: return out.part(borrow(value));
    case Kind::list: {
      // A copy, since converting an element can run code that changes the list.
      const py::tuple elements(py::reinterpret_borrow<py::object>(value));
      out.count(elements.size());
      for (const py::handle element : elements) children_.front().put(out, element);
      return;
    }
    default: return put_record(out, value);
  }
}

void Schema::put_either(Output& out, py::handle value) const {
  auto choice = std::find_if(children_.begin(), children_.end(), [&](const Schema& child) {
    return py::type::handle_of(value).is(child.type_);
  });
  if (choice == children_.end()) {
    choice = std::find_if(children_.begin(), children_.end(),
                          [&](const Schema& child) { return child.accepts(value); });
  }
  if (choice == children_.end()) {
    throw py::type_error("expected " + signature() + ", not " +
                         name_of(py::type::handle_of(value)));
  }
  out.number<uint8_t>(choice - children_.begin());
  choice->put(out, value);
}

void Schema::put_record(Output& out, py::handle value) const {
  if (children_.empty()) Codec<std::monostate>::put(out, {});
  for (size_t i = 0; i < children_.size(); ++i) {
    try {
      children_[i].put(out, py::getattr(value, names_[i]));
    } catch (const py::type_error& error) {
      throw py::type_error(name_of(type_) + "." + std::string(names_[i]) + ": " + error.what());
    }
  }
}

py::object Schema::get(Decoder& in) const {
  switch (kind_) {
    case Kind::none: Codec<std::monostate>::get(in); return py::none();
    case Kind::boolean: return py::bool_(Codec<bool>::get(in));
    case Kind::integer: return py::int_(in.number<int64_t>());
    case Kind::real: return py::float_(in.number<double>());
    case Kind::text: {
      const std::string_view text = in.text();
      PyObject* decoded = PyUnicode_DecodeUTF8(text.data(), text.size(), nullptr);
      if (decoded == nullptr && PyErr_ExceptionMatches(PyExc_UnicodeDecodeError) != 0) {
        PyErr_Clear();
        throw ChannelError(Reason::malformed, "a string is not UTF-8");
      }
      return checked(decoded);
    }
    case Kind::bytes: return copy_to_bytes(in.bytes());
    case Kind::part: return checked(PyMemoryView_FromObject(py::cast(Part(in.part())).ptr()));
    case Kind::list: {
      py::list elements;
      for (size_t left = in.count(); left > 0; --left) elements.append(children_.front().get(in));
      return elements;
    }
    case Kind::either: return children_[in.choice(children_.size())].get(in);
    case Kind::record: break;
  }
  if (children_.empty()) Codec<std::monostate>::get(in);
  const py::dict fields;
  for (size_t i = 0; i < children_.size(); ++i) fields[names_[i]] = children_[i].get(in);
  return checked(PyObject_Call(type_.ptr(), py::tuple().ptr(), fields.ptr()));
}

void bind_schema(py::module_& module) {
  py::class_<Part>(module, "Part", py::buffer_protocol()).def_buffer([](const Part& part) {
    const char* data = part.size() > 0 ? part.data() : "";
    return py::buffer_info(reinterpret_cast<const uint8_t*>(data), part.size(), /*readonly=*/true);
  });
  py::class_<Schema>(module, "Schema")
      .def(py::init<py::object, std::vector<Schema>, std::vector<py::str>>())
      .def_property_readonly("signature", &Schema::signature);
}

}  // namespace treadle::channel::python
