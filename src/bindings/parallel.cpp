// Layouts, worlds, and weights on their way between models.

#include <deque>
#include <variant>

#include "bindings/bindings.h"

namespace treadle::bindings {
namespace {

Parallel make_parallel(int dp, int tp, int pp, int vpp, int cp, int ep, const std::string& schedule,
                       const std::optional<std::string>& layout, bool simplify, bool fsdp,
                       int64_t typical_length, double target_share) {
  return {{dp, tp, pp, cp, ep}, vpp,         parse_schedule(schedule),
          layout.value_or(""),  simplify,    fsdp,
          typical_length,       target_share};
}

std::span<char> bytes_of(const py::buffer_info& buffer) {
  if (!PyBuffer_IsContiguous(buffer.view(), 'C'))
    throw InputError("a buffer for weights must be contiguous");
  if (reinterpret_cast<uintptr_t>(buffer.ptr) % alignof(float) != 0) {
    throw InputError("a buffer for weights must begin at a multiple of {} bytes", alignof(float));
  }
  return {static_cast<char*>(buffer.ptr), static_cast<size_t>(buffer.size * buffer.itemsize)};
}

const WeightBuckets& buckets_of(SharedModel& self, int64_t bucket_bytes) {
  return self.buckets.try_emplace(bucket_bytes, self.model->definition(), bucket_bytes)
      .first->second;
}

void read_weights(SharedModel& self, int64_t bucket_bytes, int64_t index,
                  const std::optional<py::buffer>& out) {
  const py::buffer_info buffer = out ? out->request(/*writable=*/true) : py::buffer_info();
  const std::span<char> bytes = out ? bytes_of(buffer) : std::span<char>();
  self.run([&] { buckets_of(self, bucket_bytes).read(*self.model, index, bytes); });
}

// Memory on a device, which Python only hands on.
struct DeviceBytes {
  Tensor bytes;
};
using Bytes = std::variant<DeviceBytes, py::buffer>;

// It does not keep a buffer alive.
Tensor tensor_of(const Bytes& data) {
  if (const auto* there = std::get_if<DeviceBytes>(&data)) return there->bytes;
  const std::span<char> bytes = bytes_of(std::get<py::buffer>(data).request());
  return at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte);
}

DeviceBytes gather_weights(SharedModel& self, int64_t bucket_bytes, int64_t index) {
  return {self.run([&] { return buckets_of(self, bucket_bytes).gather(*self.model, index); })};
}

void write_weights(SharedModel& self, int64_t bucket_bytes, int64_t index, const Bytes& data) {
  const Tensor bytes = tensor_of(data);
  self.run([&] { buckets_of(self, bucket_bytes).write(*self.model, index, bytes); });
}

// From the first member of a process group to the others, in the order of the calls.
class Broadcast {
 public:
  Broadcast(const std::string& group, int rank, int size)
      : ranks_(Mesh{size}.ranks()), world_(rank, {{ranks_, group}}) {}

  void begin(const Bytes& data) {
    const Tensor bytes = tensor_of(data);
    const py::gil_scoped_release release;
    under_way_.emplace_back(world_.broadcast(ranks_, bytes), bytes.device());
  }
  // A receiver answers only for what has arrived, so the sender never waits for one that is gone.
  void finish() {
    auto [transfer, device] = under_way_.at(0);
    under_way_.pop_front();
    transfer.wait("a broadcast of weights");
    if (world_.rank() != 0) wait_for_device(device);
  }

 private:
  Ranks ranks_;
  World world_;
  std::deque<std::pair<Transfer, Device>> under_way_;
};

}  // namespace

void bind_parallel(py::module_& m) {
  const Parallel defaults;
  py::class_<Parallel>(m, "Parallel")
      .def(py::init(&make_parallel), py::kw_only(), "dp"_a = 1, "tp"_a = 1, "pp"_a = 1, "vpp"_a = 1,
           "cp"_a = 1, "ep"_a = 1, "schedule"_a = "1f1b", "layout"_a = py::none(),
           "simplify"_a = true, "fsdp"_a = false, "typical_length"_a = defaults.typical_length,
           "target_share"_a = defaults.target_share);
  py::class_<World>(m, "World")
      .def(py::init<int, const std::map<Ranks, std::string>&>(), "rank"_a, "groups"_a);
  py::class_<DeviceBytes>(m, "DeviceBytes")
      .def(
          py::init([](int64_t size, const std::string& device) {
            return DeviceBytes{at::empty({size}, at::device(find_device(device)).dtype(at::kByte))};
          }),
          "size"_a, "device"_a);
  py::class_<Broadcast>(m, "Broadcast")
      .def(py::init<const std::string&, int, int>(), "group"_a, "rank"_a, "size"_a)
      .def("begin", &Broadcast::begin, "data"_a)
      .def("finish", &Broadcast::finish, py::call_guard<py::gil_scoped_release>());
  m.def("exit_on_nccl_errors", &exit_on_nccl_errors);
  m.def(
      "process_groups",
      [](const std::string& config, const std::optional<LoadOptions>& tuning,
         const Parallel& parallel) {
        const ModelDefinition model =
            define_tuned(Config::parse(config), tuning.value_or(LoadOptions()));
        return Partition(model, parallel).process_groups();
      },
      "config"_a, "tuning"_a, "parallel"_a);
}

void bind_weight_sync(py::class_<SharedModel, std::shared_ptr<SharedModel>>& model) {
  model
      .def(
          "weight_buckets",
          [](const SharedModel& self, int64_t bytes) {
            return WeightBuckets(self.model->definition(), bytes).sizes();
          },
          "bucket_bytes"_a)
      .def("read_weights", &read_weights, "bucket_bytes"_a, "index"_a, "out"_a)
      .def("gather_weights", &gather_weights, "bucket_bytes"_a, "index"_a)
      .def("write_weights", &write_weights, "bucket_bytes"_a, "index"_a, "data"_a)
      .def(
          "commit_weights",
          [](SharedModel& self, int64_t version) {
            self.run([&] { commit_weights(*self.model, version); });
          },
          "version"_a);
}

}  // namespace treadle::bindings
