// treadle._hlo: the simplifier of collectives, on HLO text. It needs no torch.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "base/error.h"
#include "hlo/limits.h"
#include "hlo/printer.h"
#include "hlo/reader.h"
#include "hlo/simplify.h"

namespace treadle::hlo {
namespace {

namespace py = pybind11;

std::string simplify(std::string_view text, std::optional<bool> spmd) {
  try {
    Module module = read(text);
    simplify_collectives(module, spmd);
    return print(module);
  } catch (const InputError& error) {
    py::set_error(py::module_::import("treadle.base.errors").attr("InputError"), error.what());
    throw py::error_already_set();
  }
}

}  // namespace

PYBIND11_MODULE(_hlo, module) {
  module.attr("MAX_BYTES") = kMaxBytes;
  module.def("simplify", simplify);
}

}  // namespace treadle::hlo
