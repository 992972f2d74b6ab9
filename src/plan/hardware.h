// What the planner knows of a device. Rates are those that kernels reach, not the peak.
#pragma once

namespace treadle {

struct Interconnect {
  double bytes_per_second = 1;  // Of one device, one way.
  double latency = 0;
};

struct Hardware {
  // In FLOP a second.
  double matrix_rate = 1;
  double attention_rate = 1;  // Over every key that a query sees.
  double sparse_rate = 1;     // Over selected keys.
  double memory_rate = 1;     // In bytes a second.
  double op_seconds = 0;      // To start any op.

  double memory_bytes = 0;    // For each rank.
  double reserved_bytes = 0;  // Of those, what the process takes without any tensor.
  double fragmentation = 0;   // What the allocator loses, as a share of the tensors.

  int domain = 1;  // How many consecutive ranks the near link joins.
  Interconnect near;
  Interconnect far;
  // On Gloo the engine builds sums from gathers and exchanges, in messages of its own, so that they
  // round alike on every rank. A GPU's library reduces in place.
  bool stages_messages = false;
  int concurrent_ranks = 0;  // How many ranks can compute at once, if they share processors.
};

}  // namespace treadle
