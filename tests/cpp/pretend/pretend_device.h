// A stand-in for a GPU, the device "privateuseone", on which ATen's CPU kernels do the work. It
// holds a program to what a GPU would:
//
// - An op whose tensors lie on different devices throws, unless it copies.
// - Its tensors' addresses lead nowhere, so a read from the host ends the process.
// - New memory holds NaNs.
// - It counts the times that the host waits for it.
// - It has the ops that ATen has only for CUDA, with their conditions.
// - It records and replays work as a CUDA graph does: the same ops on the same memory.
//
// Its collectives go over Gloo.
#pragma once

#include <cstdint>
#include <functional>

#pragma GCC visibility push(default)

extern "C" {
// How often, since the last call, the host has waited for work that it had given the device.
int64_t pretend_take_stalls();
// The same for the ops that it has been given, without views.
int64_t pretend_take_launches();
// From now on the op, such as "aten::addmm.dtype_out", throws, or else doubles its first result.
// Null mends it.
void pretend_break(const char* op, bool throws);
// Once the op has been given, every op throws until the device is mended.
void pretend_fault_at(const char* op);
}

namespace pretend {

// Throws if `work` moves data to or from the host.
std::function<void()> record(const std::function<void()>& work);

}  // namespace pretend

#pragma GCC visibility pop
