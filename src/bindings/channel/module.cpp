// treadle._channel: the ends of a channel and its benchmark. It needs no torch.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <algorithm>
#include <exception>

#include "base/error.h"
#include "bindings/channel/schema.h"
#include "channel/bench/contenders.h"
#include "channel/receiver_core.h"
#include "channel/sender_core.h"

namespace treadle::channel::python {
namespace {

using Seconds = std::optional<double>;  // none is for ever

Duration to_duration(double seconds) {
  if (!(seconds >= 0)) throw InputError("{} is no number of seconds", seconds);
  if (seconds > 1e9) return kForever;
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(seconds));
}

Time to_deadline(Seconds timeout) {
  return timeout ? deadline_after(to_duration(*timeout)) : kNever;
}

// Python ends a daemon thread that asks for the GIL during shutdown by unwinding it, which would
// run destructors without the GIL. Such a thread sleeps until the process exits instead.
void take_gil(PyThreadState* state) noexcept {
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    while (true) pause();
  }
}

template <typename Call>
auto without_gil(const Call& call) {
  struct Released {
    ~Released() {
      take_gil(state);
      release_dropped_buffers();
    }
    PyThreadState* state = PyEval_SaveThread();
  } const released;
  return call();
}

// Repeats `attempt(deadline)` until it succeeds, in slices between which signal handlers run.
template <typename Attempt>
auto wait(Time deadline, const char* complaint, const Attempt& attempt) {
  while (true) {
    const Time slice = std::min(deadline, deadline_after(std::chrono::milliseconds(100)));
    if (auto result = without_gil([&] { return attempt(slice); })) return result;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    if (slice == deadline) {
      PyErr_SetString(PyExc_TimeoutError, complaint);
      throw py::error_already_set();
    }
  }
}

Options to_options(py::handle options) {
  const auto bytes = [&](const char* name) { return options.attr(name).cast<uint64_t>(); };
  Options out{.timeout = to_duration(options.attr("timeout").cast<double>()),
              .spin = to_duration(options.attr("spin").cast<double>()),
              .queue_bytes = bytes("queue_bytes"),
              .max_message_bytes = bytes("max_message_bytes"),
              .secret = options.attr("secret").cast<std::string>()};
  if (const py::object tls = options.attr("tls"); !tls.is_none()) {
    out.tls = {tls.attr("certificate").cast<std::string>(), tls.attr("key").cast<std::string>(),
               tls.attr("authority").cast<std::string>()};
  }
  return out;
}

// Never released, and looked up beforehand: nothing can be imported while Python shuts down.
py::handle channel_error_type, input_error_type;

py::object to_python(const std::optional<ChannelError>& error) {
  if (!error) return py::none();
  py::object instance = channel_error_type(error->what());
  instance.attr("reason") = to_string(error->reason());
  return instance;
}

void translate(std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param)
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const ChannelError& error) {
    const py::object instance = to_python(error);
    py::set_error(py::type::handle_of(instance), instance);
  } catch (const InputError& error) {
    py::set_error(input_error_type, error.what());
  }
}

uint64_t post(SenderCore& core, const Schema& schema, py::handle value, uint8_t flags,
              Time deadline) {
  Message message = schema.encode(value);
  return wait(deadline, "the queue stayed full, so the message was not sent",
              [&](Time until) { return core.post(message, flags, until); })
      .value();
}

void bind_sender(py::module_& module) {
  py::class_<Ticket>(module, "Ticket")
      .def("wait", [](Ticket& ticket, const Schema& schema, Seconds timeout) {
        const auto attempt = [&](Time until) { return ticket.wait(until); };
        return schema.decode(wait(to_deadline(timeout), "no reply has come yet", attempt).value());
      });

  py::class_<SenderCore, std::shared_ptr<SenderCore>>(module, "Sender")
      .def(py::init([](const std::string& address, const std::string& signature, py::handle given) {
        const Options options = to_options(given);
        return without_gil([&] {
          return std::make_shared<SenderCore>(Address::parse(address), signature, options);
        });
      }))
      .def("post", [](SenderCore& core, const Schema& schema, py::handle value,
                      Seconds timeout) { post(core, schema, value, 0, to_deadline(timeout)); })
      .def("send",
           [](SenderCore& core, const Schema& schema, py::handle value, Seconds timeout) {
             const Time deadline = to_deadline(timeout);
             const uint64_t sequence = post(core, schema, value, kWantsAck, deadline);
             wait(deadline, "the message is queued but not yet acknowledged",
                  [&](Time until) { return core.wait_acknowledged(sequence + 1, until); });
           })
      .def("request",
           [](const std::shared_ptr<SenderCore>& core, const Schema& schema, py::handle value,
              Seconds timeout) {
             return Ticket(core, post(*core, schema, value, kWantsReply, to_deadline(timeout)));
           })
      .def("flush",
           [](SenderCore& core, Seconds timeout) {
             const uint64_t count = without_gil([&] { return core.ask_for_acknowledgement(); });
             wait(to_deadline(timeout), "some messages are not yet acknowledged",
                  [&](Time until) { return core.wait_acknowledged(count, until); });
           })
      .def("wait_closed",
           [](SenderCore& core, Seconds timeout) {
             wait(to_deadline(timeout), "the sender is still active",
                  [&](Time until) { return core.wait_closed(until); });
             return to_python(core.status().error);
           })
      .def("status",
           [](SenderCore& core) {
             const SenderStatus status = without_gil([&] { return core.status(); });
             return py::make_tuple(to_python(status.error), status.connected, status.acknowledged,
                                   status.queued_bytes, status.reconnections);
           })
      .def("take_undelivered",
           [](SenderCore& core, const Schema& schema) {
             py::list values;
             for (const Message& message : core.take_undelivered()) {
               values.append(schema.decode(message));
             }
             return values;
           })
      .def("close", [](SenderCore& core) { without_gil([&] { core.close(); }); });
}

py::tuple receive(ReceiverCore& core, const Schema& schema, Seconds timeout) {
  const Time deadline = to_deadline(timeout);
  while (true) {
    Delivery delivery =
        wait(deadline, "no message has come", [&](Time until) { return core.recv(until); }).value();
    try {
      py::object value = schema.decode(delivery.message);
      return py::make_tuple(std::move(value), std::move(delivery.path));
    } catch (const ChannelError& error) {
      delivery.path.refuse(error);
    }
  }
}

void bind_receiver(py::module_& module) {
  py::class_<ReturnPath>(module, "ReturnPath")
      .def("reply", [](ReturnPath& path, const Schema& schema, py::handle value, Seconds timeout) {
        Message message = schema.encode(value);
        wait(to_deadline(timeout), "the queue stayed full, so the reply was not sent",
             [&](Time until) { return path.reply(message, until); });
      });

  py::class_<ReceiverCore, std::shared_ptr<ReceiverCore>>(module, "Receiver")
      .def(py::init([](const std::string& address, const std::string& signature, py::handle given) {
        const Options options = to_options(given);
        return without_gil([&] {
          return std::make_shared<ReceiverCore>(Address::parse(address), signature, options);
        });
      }))
      .def_property_readonly("address", &ReceiverCore::address)
      .def("recv", receive)
      .def("flush",
           [](ReceiverCore& core, Seconds timeout) {
             wait(to_deadline(timeout), "some replies are not yet acknowledged",
                  [&](Time until) { return core.flush(until); });
           })
      .def("status",
           [](ReceiverCore& core) {
             const ReceiverStatus status = without_gil([&] { return core.status(); });
             return py::make_tuple(status.closed, status.senders, status.queued_bytes,
                                   status.refusals, to_python(status.last_refusal));
           })
      .def("close", [](ReceiverCore& core) { without_gil([&] { core.close(); }); });
}

py::tuple measure(const bench::Harness& harness, const std::string& transport_name,
                  const std::string& mode_name, size_t bytes) {
  const Transport transport = Address::parse(transport_name).transport;
  const auto figures = [](const bench::Result& result) {
    return py::make_tuple(result.median_s, result.p99_s, result.bytes_per_s);
  };
  for (const bench::Mode mode : bench::kModes) {
    if (to_string(mode) != mode_name) continue;
    const bench::Comparison both =
        without_gil([&] { return bench::compare_with_raw(harness, transport, mode, bytes); });
    return py::make_tuple(figures(both.channel), figures(both.raw));
  }
  throw InputError("there is no mode named {}", mode_name);
}

}  // namespace

PYBIND11_MODULE(_channel, module) {
  channel_error_type = PyErr_NewExceptionWithDoc(
      "treadle.channel.ChannelError", "A channel closed or lost a peer; `reason` says why.",
      PyExc_ConnectionError, nullptr);
  module.attr("ChannelError") = channel_error_type;
  input_error_type =
      py::object(py::module_::import("treadle.base.errors").attr("InputError")).release();
  py::register_local_exception_translator(translate);

  bind_schema(module);
  bind_sender(module);
  bind_receiver(module);
  module.def("has_openssl", has_openssl);
  module.def("make_credentials", [](const std::vector<std::string>& hosts) {
    const Credentials made = make_credentials(hosts);
    return py::make_tuple(made.certificate, made.key, made.authority);
  });
  py::class_<bench::Harness>(module, "Harness")
      .def(py::init([](size_t largest_bytes, double seconds) {
        return bench::Harness(largest_bytes, to_duration(seconds));
      }))
      .def("measure", measure);
}

}  // namespace treadle::channel::python
