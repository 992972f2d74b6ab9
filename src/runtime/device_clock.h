// When a device got to points in its work, which the host may have passed long before.
#pragma once

#include <c10/core/Event.h>

#include "backends/device.h"

namespace treadle {

// Seconds on the host's monotonic clock.
double monotonic_seconds();

class DeviceClock {
 public:
  explicit DeviceClock(Device device) : device_(device) {}

  // Returns the mark's number.
  size_t mark();
  // Waits for the device, and gives each mark's time on the host's clock.
  std::vector<double> finish();

 private:
  Device device_;
  std::vector<double> times_;
  std::vector<c10::Event> events_;
};

}  // namespace treadle
