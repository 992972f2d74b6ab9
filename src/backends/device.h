// Where tensors live, and the only ways between a device's memory and the host's.
#pragma once

#include "backends/tensor.h"

namespace treadle {

using Device = at::Device;

// "cpu", "cuda", "cuda:1", or "auto" for a GPU if there is one. Without an index it is the thread's
// current GPU. Throws InputError if this machine has no such device.
Device find_device(const std::string& name);

// Neither waits for the device, and `x` may be changed as soon as they return. A tensor that is
// there already is returned as it is.
Tensor to_device(const Tensor& x, Device device);
void copy_to_device(const Tensor& to, const Tensor& x);
// The same values are sent once, and stay.
Tensor device_constant(const std::vector<float>& values, Device device);

// These wait for the work that the device has been given.
Tensor to_host(const Tensor& x);
TensorMap on_host(TensorMap tensors);
void wait_for_device(Device device);

// While one lives, the functions above throw Refused on its thread instead of reaching a device.
// Work that is being recorded must not depend on the host's memory.
class NoTransfers {
 public:
  struct Refused : std::runtime_error {
    Refused() : std::runtime_error("a kernel moves data between the host and the device") {}
  };

  NoTransfers();
  NoTransfers(const NoTransfers&) = delete;
  NoTransfers& operator=(const NoTransfers&) = delete;
  ~NoTransfers();
};

// In bytes, or 0 if it is not known.
double total_memory(Device device);
// The most bytes that tensors have taken on a GPU so far; 0 on another device.
double peak_memory(Device device);
// Throws InputError if `bytes` for `what` exceed the device's memory.
void require_memory(double bytes, std::string_view what, Device device);

// torch's messages go on with advice and a backtrace.
std::string first_line(const std::exception& error);

// Tells the user, on standard error, that something runs more slowly than it should.
void warn(std::string_view text);

}  // namespace treadle
