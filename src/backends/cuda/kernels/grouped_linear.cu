// The experts' three products. A block makes 128 x 128 sums of one group, from two tiles of each
// factor in shared memory: it works on one while the next arrives.
#include "backends/cuda/kernels/set.cuh"
#include "backends/cuda/kernels/tiles.cuh"

namespace treadle::cuda::TREADLE_TARGET {
namespace {

constexpr int kSide = 128, kStep = 64, kThreads = 8 * kWarp;
// A warp's squares. Four warps go down the block, and two across.
constexpr int kDown = 2, kAcross = 4;
using Sums = Square[kDown][kAcross];

DEVICE int warp_row() { return warp_index() / 2 * kDown * kSquare; }
DEVICE int warp_column() { return warp_index() % 2 * kAcross * kSquare; }

// `count` vectors to be summed over, which are rows or columns of a matrix.
struct Factor {
  const Bf16* data;
  int64_t stride;
  int count;
};

DEVICE Factor factor_at(In x, int64_t row, int column, int width, int count) {
  return {static_cast<const Bf16*>(x.data) + (row * width + column), width, lesser(count, kSide)};
}

template <Depth kDepth>
class Buffers {
 public:
  EITHER explicit Buffers(Carver& carver)
      : both_(carver.tile<Bf16>(2 * kRows, kIsAcross ? kStep : kSide)) {}

  DEVICE void start_fill(int step, const Factor& f, int depth) const {
    constexpr int kLanes = 8;
    const int first = step * kStep, left = lesser(depth - first, kStep);
    const Bf16* const corner = f.data + (kIsAcross ? first : first * f.stride);
    for (int row = thread_index() / kLanes; row < kRows; row += kThreads / kLanes) {
      const bool is_there = row < (kIsAcross ? f.count : left);
      both_.fill_row(step % 2 * kRows + row, is_there ? corner + row * f.stride : nullptr,
                     kIsAcross ? left : f.count, thread_index() % kLanes, kLanes);
    }
  }
  DEVICE Tile<Bf16> from(int step, int vector) const {
    return both_.from(step % 2 * kRows + (kIsAcross ? vector : 0), kIsAcross ? 0 : vector);
  }

 private:
  static constexpr bool kIsAcross = kDepth == Depth::across;
  static constexpr int kRows = kIsAcross ? kSide : kStep;

  Tile<Bf16> both_;
};

template <Depth kA, Depth kB>
struct Memory {
  Buffers<kA> a;
  Buffers<kB> b;

  EITHER Memory(Carver& carver, const Groups&) : a(carver), b(carver) {}
};

// Calls write(row, column, two neighbouring sums, whether the second is wanted) all over the block.
template <Depth kA, Depth kB, typename Write>
DEVICE void multiply_block(const Groups& groups, Factor a, Factor b, int depth, Write write) {
  Carver carver(shared_memory<char>());
  const Memory<kA, kB> memory(carver, groups);
  const int steps = ceil_div(depth, kStep);
  Sums sums = {};
  for (int step = -1; step < steps; ++step) {
    wait_for_copies();
    __syncthreads();
    if (step + 1 < steps) {
      memory.a.start_fill(step + 1, a, depth);
      memory.b.start_fill(step + 1, b, depth);
    }
    if (step < 0 || warp_row() >= a.count || warp_column() >= b.count) continue;
    multiply<kA, kB>(sums, memory.a.from(step, warp_row()), memory.b.from(step, warp_column()),
                     kStep);
  }
#pragma unroll
  for (int m = 0; m < kDown; ++m) {
#pragma unroll
    for (int n = 0; n < kAcross; ++n) {
#pragma unroll
      for (int e = 0; e < Square::kOwn; e += 2) {
        const int row = warp_row() + m * kSquare + Square::row(e);
        const int column = warp_column() + n * kSquare + Square::column(e);
        if (row >= a.count || column >= b.count) continue;
        write(row, column, Pack<2>{sums[m][n].at[e], sums[m][n].at[e + 1]}, column + 1 < b.count);
      }
    }
  }
}

// The blocks of a group begin at this blockIdx.x. That leaves gaps, but takes no sum over the
// groups before it.
DEVICE int first_block(const Groups& a, int group) { return a.offsets[group] / kSide + group; }

DEVICE int group_of_block(const Groups& a) {
  int low = 0;
  for (int high = a.count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (first_block(a, middle) <= static_cast<int>(blockIdx.x) ? low : high) = middle;
  }
  return low;
}

// y = x * w^T where kW is `across`, and x * w where it is `down`.
template <Depth kW>
__global__ void __launch_bounds__(kThreads) rows_kernel(Groups a, In x, In w, Out y) {
  constexpr bool kIsForward = kW == Depth::across;
  const int depth = kIsForward ? a.inputs : a.outputs, width = kIsForward ? a.outputs : a.inputs;
  const int group = group_of_block(a), left = static_cast<int>(blockIdx.y) * kSide;
  const int top = a.offsets[group] + (static_cast<int>(blockIdx.x) - first_block(a, group)) * kSide;
  const int rows = a.offsets[group + 1] - top;
  if (rows <= 0) return;
  const int64_t matrix = int64_t{group} * a.outputs;
  const bool in_pairs = width % 2 == 0 && reinterpret_cast<uintptr_t>(y.data) % 4 == 0;
  multiply_block<Depth::across, kW>(
      a, factor_at(x, top, 0, depth, rows),
      factor_at(w, matrix + (kIsForward ? left : 0), kIsForward ? 0 : left, a.inputs, width - left),
      depth, [&](int row, int column, const Pack<2>& pair, bool has_second) {
        const Out target = y + (int64_t{top + row} * width + left + column);
        if (in_pairs) return store(target, pair);
        store_one(target, pair[0]);
        if (has_second) store_one(target + 1, pair[1]);
      });
}

// Each sum has one writer. It adds with atomics only so as not to wait for the old value.
__global__ void __launch_bounds__(kThreads) weight_grad_kernel(Groups a, In dy, In x, float* dw) {
  const int each = ceil_div(a.outputs, kSide), group = static_cast<int>(blockIdx.x) / each;
  const int top = static_cast<int>(blockIdx.x) % each * kSide;
  const int left = static_cast<int>(blockIdx.y) * kSide;
  const int first = a.offsets[group], rows = a.offsets[group + 1] - first;
  if (rows == 0) return;
  const bool in_pairs = a.inputs % 2 == 0 && reinterpret_cast<uintptr_t>(dw) % 8 == 0;
  float* const corner = dw + ((int64_t{group} * a.outputs + top) * a.inputs + left);
  multiply_block<Depth::down, Depth::down>(
      a, factor_at(dy, first, top, a.outputs, a.outputs - top),
      factor_at(x, first, left, a.inputs, a.inputs - left), rows,
      [&](int row, int column, const Pack<2>& pair, bool has_second) {
        float* const target = corner + (int64_t{row} * a.inputs + column);
        if (in_pairs) return atomic_add_pair(target, pair[0], pair[1]);
        atomicAdd(target, pair[0]);
        if (has_second) atomicAdd(target + 1, pair[1]);
      });
}

template <Depth kA, Depth kB, typename Result>
bool run(Queue& queue, int64_t down, int width, void (*kernel)(Groups, In, In, Result),
         const Groups& a, In left, In right, Result result) {
  const int64_t bytes = bytes_of<Memory<kA, kB>>(a);
  if (!left.is_bf16 || !right.is_bf16 || bytes > queue.limits.shared_bytes) return false;
  launch(queue, {a.rows == 0 ? 0 : down, ceil_div(width, kSide), kThreads, bytes}, kernel, a, left,
         right, result);
  return true;
}

}  // namespace

bool grouped_linear(Queue& queue, const Groups& a, In x, In w, Out y) {
  return run<Depth::across, Depth::across>(queue, a.rows / kSide + a.count, a.outputs,
                                           rows_kernel<Depth::across>, a, x, w, y);
}

bool grouped_linear_input_grad(Queue& queue, const Groups& a, In dy, In w, Out dx) {
  return run<Depth::across, Depth::down>(queue, a.rows / kSide + a.count, a.inputs,
                                         rows_kernel<Depth::down>, a, dy, w, dx);
}

bool grouped_linear_weight_grad(Queue& queue, const Groups& a, In dy, In x, float* dw) {
  return run<Depth::down, Depth::down>(queue, int64_t{a.count} * ceil_div(a.outputs, kSide),
                                       a.inputs, weight_grad_kernel, a, dy, x, dw);
}

}  // namespace treadle::cuda::TREADLE_TARGET
