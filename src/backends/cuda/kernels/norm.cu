// RMS and layer norm with the residual's sum. A team of threads holds a row in its registers, so
// each element is read once: a few lanes for a head, several warps for a hidden state.
#include "backends/cuda/kernels/reductions.cuh"
#include "backends/cuda/kernels/set.cuh"

namespace treadle::cuda::TREADLE_TARGET {
namespace {

constexpr int kMaxTeam = 512;

struct Teams {
  int threads;  // Of one.
  int per_block;

  Teams(int width, int elements_each) {
    const int least = ceil_div(width, elements_each);
    threads = least <= kWarp ? 1 << bits_for(least) : round_up(least, kWarp);
    per_block = greater(1, 256 / threads);
  }
  DEVICE int own() const { return thread_index() / threads; }
};

// A thread's packs of one row. Those outside the matrix are zero.
template <int V, int kPacks>
class HeldRow {
 public:
  Pack<V> packs[kPacks] = {};

  DEVICE HeldRow(const NormShape& shape, const Teams& teams, int64_t row)
      : width_(row < shape.rows ? shape.width : 0),
        first_(thread_index() % teams.threads * V),
        step_(teams.threads * V) {}

  // Calls visit(index in packs, first column).
  template <typename Visit>
  DEVICE void each(Visit visit) const {
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      if (first_ + p * step_ < width_) visit(p, first_ + p * step_);
    }
  }

  // Calls visit(index in packs, index in the pack).
  template <typename Visit>
  DEVICE void each_element(Visit visit) const {
    each([&](int p, int) {
#pragma unroll
      for (int i = 0; i < V; ++i) visit(p, i);
    });
  }

  DEVICE float mean(float own_sum, const NormShape& shape, Exchange& exchange) const {
    return team_reduce(own_sum, Sum(), step_ / V, exchange) / static_cast<float>(shape.width);
  }

  // Returns 1 / the deviation.
  DEVICE float normalise(const NormShape& shape, Exchange& exchange) {
    if (shape.centered) {
      float sum = 0;
      each_element([&](int p, int i) { sum += packs[p][i]; });
      const float centre = mean(sum, shape, exchange);
      each_element([&](int p, int i) { packs[p][i] -= centre; });
    }
    float squares = 0;
    each_element([&](int p, int i) { squares += packs[p][i] * packs[p][i]; });
    const float inverse = 1 / sqrtf(mean(squares, shape, exchange) + shape.eps);
    each_element([&](int p, int i) { packs[p][i] *= inverse; });
    return inverse;
  }

 private:
  int width_, first_, step_;
};

template <int V, int kPacks>
__global__ void __launch_bounds__(kMaxTeam) norm_kernel(Norm a, Teams teams) {
  const int64_t row = int64_t{blockIdx.x} * teams.per_block + teams.own();
  const int64_t start = row * a.shape.width;
  HeldRow<V, kPacks> x(a.shape, teams, row);
  x.each([&](int p, int column) { x.packs[p] = load<V>(a.x + (start + column)); });
  if (a.residual.data) {
    Pack<V> residual[kPacks] = {};
    x.each([&](int p, int column) { residual[p] = load<V>(a.residual + (start + column)); });
    x.each_element([&](int p, int i) {
      x.packs[p][i] = as_stored(x.packs[p][i] + residual[p][i], a.sum.is_bf16);
    });
    x.each([&](int p, int column) { store(a.sum + (start + column), x.packs[p]); });
  }
  x.normalise(a.shape, *shared_memory<Exchange>());
  x.each([&](int p, int column) {
    const Pack<V> weight = load<V>(a.weight + column);
    Pack<V> y = a.bias.data ? load<V>(a.bias + column) : Pack<V>{};
#pragma unroll
    for (int i = 0; i < V; ++i) y[i] += x.packs[p][i] * weight[i];
    store(a.y + (start + column), y);
  });
}

// Each block leaves the weight's gradient over its own rows in a row of `parts`.
template <int V, int kPacks>
__global__ void __launch_bounds__(kMaxTeam)
    norm_grad_kernel(NormGrad a, Teams teams, float* parts) {
  Exchange& exchange = *shared_memory<Exchange>();
  const NormShape& shape = a.shape;
  HeldRow<V, kPacks> dweight(shape, teams, 0);
  for (int64_t first = int64_t{blockIdx.x} * teams.per_block; first < shape.rows;
       first += int64_t{gridDim.x} * teams.per_block) {
    const int64_t row = first + teams.own(), start = row * shape.width;
    HeldRow<V, kPacks> n(shape, teams, row);
    Pack<V> dn[kPacks] = {};
    n.each([&](int p, int column) {
      n.packs[p] = load<V>(a.x + (start + column));
      dn[p] = load<V>(a.dy + (start + column));
    });
    const float inverse = n.normalise(shape, exchange);

    float along = 0, sum = 0;
    n.each([&](int p, int column) {
      const Pack<V> weight = load<V>(a.weight + column);
#pragma unroll
      for (int i = 0; i < V; ++i) {
        dweight.packs[p][i] += dn[p][i] * n.packs[p][i];
        dn[p][i] *= weight[i];
        along += dn[p][i] * n.packs[p][i];
        sum += dn[p][i];
      }
    });
    if (!a.dx.data) continue;
    along = n.mean(along, shape, exchange);
    const float centre = shape.centered ? n.mean(sum, shape, exchange) : 0;
    n.each([&](int p, int column) {
      Pack<V> dx = a.dresidual.data ? load<V>(a.dresidual + (start + column)) : Pack<V>{};
#pragma unroll
      for (int i = 0; i < V; ++i) dx[i] += inverse * (dn[p][i] - n.packs[p][i] * along - centre);
      store(a.dx + (start + column), dx);
    });
  }
  if (!parts) return;

  float* const by_team = reinterpret_cast<float*>(&exchange + 1);
  dweight.each([&](int p, int column) {
    store(Out{by_team} + (teams.own() * shape.width + column), dweight.packs[p]);
  });
  __syncthreads();
  for (int column = thread_index(); column < shape.width; column += block_threads()) {
    float sum = 0;
    for (int team = 0; team < teams.per_block; ++team) sum += by_team[team * shape.width + column];
    parts[int64_t{blockIdx.x} * shape.width + column] = sum;
  }
}

// A lane for each column, and the rows dealt out to the warps.
__global__ void sum_columns_kernel(const float* parts, int64_t rows, int width, float* sums) {
  float* const by_thread = shared_memory<float>();
  const int column = static_cast<int>(blockIdx.x) * kWarp + lane_index();
  float sum = 0;
  if (column < width) {
#pragma unroll 8
    for (int64_t row = warp_index(); row < rows; row += block_threads() / kWarp) {
      sum += parts[row * width + column];
    }
  }
  by_thread[thread_index()] = sum;
  __syncthreads();
  if (warp_index() > 0 || column >= width) return;
  for (int other = thread_index() + kWarp; other < block_threads(); other += kWarp) {
    sum += by_thread[other];
  }
  sums[column] += sum;
}

template <int V, int kPacks>
bool run_norm(Queue& queue, const Norm& a) {
  const Teams teams(a.shape.width, V * kPacks);
  if (teams.threads > kMaxTeam) return false;
  launch(queue,
         {ceil_div(a.shape.rows, teams.per_block), 1, teams.threads * teams.per_block,
          sizeof(Exchange)},
         norm_kernel<V, kPacks>, a, teams);
  return true;
}

template <int V, int kPacks>
bool run_norm_grad(Queue& queue, const NormGrad& a) {
  const int width = a.shape.width;
  const Teams teams(width, V * kPacks);
  if (teams.threads > kMaxTeam) return false;
  if (a.shape.rows == 0) return true;
  const int64_t blocks =
      lesser(ceil_div(a.shape.rows, teams.per_block), queue.limits.blocks_to_fill());
  const int64_t row_bytes = int64_t{width} * int64_t{sizeof(float)};
  float* const parts = a.dweight ? static_cast<float*>(queue.scratch(blocks * row_bytes)) : nullptr;
  launch(queue,
         {blocks, 1, teams.threads * teams.per_block,
          int64_t{sizeof(Exchange)} + teams.per_block * row_bytes},
         norm_grad_kernel<V, kPacks>, a, teams, parts);
  if (!parts) return true;
  launch(queue, {ceil_div(width, kWarp), 1, kMaxTeam, kMaxTeam * sizeof(float)}, sum_columns_kernel,
         static_cast<const float*>(parts), blocks, width, a.dweight);
  return true;
}

}  // namespace

bool norm(Queue& queue, const Norm& a) {
  if (a.shape.width % kVector != 0 || !are_aligned(a.x, a.residual, a.weight, a.bias, a.sum, a.y)) {
    return run_norm<1, 8>(queue, a);
  }
  return run_norm<kVector, 2>(queue, a);
}

bool norm_grad(Queue& queue, const NormGrad& a) {
  if (a.shape.width % kVector != 0 || !are_aligned(a.dy, a.x, a.weight, a.dresidual, a.dx)) {
    return run_norm_grad<1, 8>(queue, a);
  }
  return run_norm_grad<kVector, 2>(queue, a);
}

}  // namespace treadle::cuda::TREADLE_TARGET
