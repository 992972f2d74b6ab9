#include <ATen/Parallel.h>

#include <csignal>

#include "backends/cuda_ops.h"
#include "bindings/bindings.h"
#include "runtime/cuda_graph.h"
#include "selftest/bf16_check.h"

namespace treadle::bindings {
namespace {

// Python runs its signal handlers only between bytecodes, so during a method a handler of ours
// comes first, raises the model's flag and passes the signal on. A program that has set its own
// handler does not want KeyboardInterrupt, and its methods run to their end.
class InterruptScope {
 public:
  explicit InterruptScope(std::atomic<bool>* flag) : active_(flag != nullptr) {
    if (!active_) return;
    flag_ = flag;
    struct sigaction ours {};
    ours.sa_handler = on_interrupt;
    sigaction(SIGINT, &ours, &python_);
  }
  InterruptScope(const InterruptScope&) = delete;
  InterruptScope& operator=(const InterruptScope&) = delete;
  ~InterruptScope() {
    if (active_) sigaction(SIGINT, &python_, nullptr);
  }

  static bool would_raise_here() {
    const py::module_ signal = py::module_::import("signal");
    const py::module_ threading = py::module_::import("threading");
    return threading.attr("current_thread")().is(threading.attr("main_thread")()) &&
           signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"));
  }

 private:
  static void on_interrupt(int number) {
    flag_.load()->store(true);
    PyErr_SetInterruptEx(number);  // Safe in a signal handler, and without the GIL.
  }

  static inline std::atomic<std::atomic<bool>*> flag_ = nullptr;
  struct sigaction python_ {};
  bool active_;
};

DType dtype_named(const std::string& name) {
  return choose<bool>("dtype", name, {"float32", "bfloat16"}) ? DType::bf16 : DType::f32;
}

py::list kernel_checks(const std::string& place, const std::string& dtype,
                       const std::string& kernels, uint64_t seed) {
  const Device device = find_device(place);
  const DType activations = dtype_named(dtype);
  const std::optional<std::string> set = device_kernel_set(kernels, device);
  py::list rows;
  for (const KernelCheck& check :
       set ? check_device_kernels(device, *set, activations, seed).checks : check_kernels(seed)) {
    rows.append(py::dict("kernels"_a = check.kernels, "op"_a = check.op, "error"_a = check.error,
                         "passed"_a = check.passed(), "failure"_a = check.failure));
  }
  return rows;
}

}  // namespace

void SharedModel::run_method(const std::function<void()>& method) {
  const bool interruptible = InterruptScope::would_raise_here();
  try {
    const py::gil_scoped_release unlocked;
    const std::lock_guard lock(mutex_);
    model->cancel = false;
    const InterruptScope scope(interruptible ? &model->cancel : nullptr);
    at::internal::lazy_init_num_threads();  // Our kernels follow torch.set_num_threads.
    method();
  } catch (const Cancelled&) {
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    throw;
  }
}

PYBIND11_MODULE(_engine, m) {
  // A message may quote a file's bytes, which need not be UTF-8.
  static const py::handle input_error =
      py::exception<InputError>(m, "InputError", PyExc_ValueError).release();
  py::register_local_exception_translator([](std::exception_ptr thrown) {  // NOLINT: its signature
    try {
      if (thrown) std::rethrow_exception(thrown);
    } catch (const InputError& error) {
      py::set_error(input_error, py::bytes(error.what()).attr("decode")("utf-8", "replace"));
    } catch (const c10::OutOfMemoryError& error) {
      const std::string text = error.what_without_backtrace();
      py::set_error(input_error,
                    (text.substr(0, text.find(" Including")).substr(0, text.find(" Of the")) +
                     " Lower train.micro_batch_tokens, set train.recompute=full or use more GPUs")
                        .c_str());
    }
  });
  py::register_local_exception<Cancelled>(m, "Cancelled", PyExc_RuntimeError);
  py::register_local_exception<CommunicationError>(m, "CommunicationError", PyExc_RuntimeError);

  bind_rows(m);
  bind_parallel(m);
  bind_model(m);
  bind_losses(m);
  bind_trainer(m);
  bind_serial_form(m);

  m.def(
      "kernel_sets",
      [](const std::string& dtype) { return Backend::tuned_names(dtype_named(dtype)); },
      "dtype"_a = "float32");
  m.def(
      "kernels_in_use",
      [](const std::string& device, const std::string& dtype) {
        const std::optional<std::string> set = device_kernel_set("auto", find_device(device));
        if (set) return *set;
        return dtype_named(dtype) == DType::bf16 ? cpu_kernel_set("auto", DType::bf16)
                                                 : std::string(Backend::named("auto").name());
      },
      "device"_a = "cpu", "dtype"_a = "float32");
  m.def("num_threads", &at::get_num_threads);
  m.def(
      "find_device", [](const std::string& name) { return find_device(name).str(); }, "name"_a);
  m.def("cuda_kernels_built", &cuda_kernels_built);
  m.def("cuda_graphs_built", &CudaGraphRecorder::has_cuda_graphs);
  m.def("check_kernels", &kernel_checks, py::kw_only(), "device"_a = "cpu", "dtype"_a = "float32",
        "kernels"_a = "auto", "seed"_a = 0);
}

}  // namespace treadle::bindings
