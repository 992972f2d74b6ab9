// All that the kernels ask of a GPU beyond CUDA's barriers, shuffles and atomics. Without nvcc,
// the tests' emulation of a grid gives the same names, and the kernels land in another namespace.
#pragma once

#include "backends/cuda/kernels/grid.h"

#ifndef __CUDACC__
#include "cuda/emulation/target.h"
#else

#define TREADLE_TARGET gpu
#define DEVICE __device__ __forceinline__
#define EITHER __host__ __device__ __forceinline__

namespace treadle::cuda::gpu {

template <typename... Args>
void launch(Queue& queue, const Grid& grid, void (*kernel)(Args...), Args... args) {
  void* arguments[] = {&args...};
  launch_untyped(queue, grid, reinterpret_cast<const void*>(kernel), arguments);
}

template <typename T>
DEVICE T* shared_memory() {
  extern __shared__ Words<4> block_memory[];
  return reinterpret_cast<T*>(block_memory);
}

template <int N>
DEVICE Words<N> read_words(const void* source) {
  return *static_cast<const Words<N>*>(source);
}

template <int N>
DEVICE void write_words(void* target, const Words<N>& words) {
  *static_cast<Words<N>*>(target) = words;
}

DEVICE float fast_exp(float x) { return __expf(x); }

DEVICE uint32_t round_to_bf16_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// To global memory, aligned to 8 bytes.
DEVICE void atomic_add_pair(float* target, float first, float second) {
#if __CUDA_ARCH__ >= 900
  atomicAdd(reinterpret_cast<float2*>(target), make_float2(first, second));
#else
  atomicAdd(target, first);
  atomicAdd(target + 1, second);
#endif
}

DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts to copy 16 bytes from global to shared memory. They are there once this thread has waited.
DEVICE void start_copy(void* target, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
               :
               : "r"(shared_address(target)), "l"(__cvta_generic_to_global(source))
               : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" : : : "memory"); }

// Lane l names row l % 8 of matrix l / 8, of four 8 x 8 matrices of bf16 in shared memory. From
// each matrix, or its transpose, it gets columns 2 * (l % 4) and the next of row l / 4.
template <bool kTransposed>
DEVICE Words<4> load_matrices(const void* row) {
  Words<4> m;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.at[0]), "=r"(m.at[1]), "=r"(m.at[2]), "=r"(m.at[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.at[0]), "=r"(m.at[1]), "=r"(m.at[2]), "=r"(m.at[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
  return m;
}

// c[16, 8] += a[16, 16] * b[8, 16]^T on the tensor cores, in 8 x 8 matrices spread over the lanes
// as above. Those of a go down and then across; b0 and b1 go across; c's two go down.
DEVICE void multiply_matrices(float* c, const Words<4>& a, uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1));
}

}  // namespace treadle::cuda::gpu

#endif
