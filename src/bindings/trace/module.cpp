// treadle._trace: spans, the trace file and step metrics. It needs no torch.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include "base/error.h"
#include "trace/peer_clock.h"
#include "trace/step_metrics.h"
#include "trace/trace_file.h"

namespace treadle::trace {
namespace {

namespace py = pybind11;
using py::literals::operator""_a;

Placement parse_placement(const std::string& name) {
  if (name == "colocated") return Placement::colocated;
  if (name == "rollout_apart") return Placement::rollout_apart;
  if (name == "disaggregated") return Placement::disaggregated;
  throw InputError("there is no placement named {}", name);
}

void translate(std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param)
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const InputError& error) {
    py::set_error(py::module_::import("treadle.base.errors").attr("InputError"), error.what());
  }
}

}  // namespace

PYBIND11_MODULE(_trace, module) {
  py::register_local_exception_translator(translate);

  using Details = std::map<std::string, int64_t>;
  py::class_<Span>(module, "Span")
      .def(py::init<std::string, double, double, int64_t, std::string, int64_t, Details>(),
           "name"_a, "begin"_a, "end"_a, "step"_a, "role"_a, "rank"_a, "details"_a);

  py::class_<TraceFile>(module, "TraceFile")
      .def(py::init<Path, int64_t, double>(), "path"_a, "last_step"_a, "now"_a)
      .def("append", [](TraceFile& file, const std::vector<Span>& spans) { file.append(spans); });

  py::class_<PeerClock>(module, "PeerClock")
      .def(py::init<>())
      .def("observe", &PeerClock::observe)
      .def_property_readonly("offset", &PeerClock::offset);

  module.def("step_metrics", [](const std::vector<Span>& spans, const std::string& placement) {
    return step_metrics(spans, parse_placement(placement));
  });
}

}  // namespace treadle::trace
