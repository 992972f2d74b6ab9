// The three GEMMs. Each call takes another copy of the weights, so that they come from memory as
// they do in a model.
#include <utility>

#include "measure.h"

namespace treadle::cpu {
namespace {

constexpr int64_t kPoolFloats = 2 * kVocabulary * kHidden;

class Gemm {
 public:
  explicit Gemm(benchmark::State& state)
      : m(state.range(0)),
        out(state.range(1)),
        in(state.range(2)),
        x(random_floats(m * in)),
        y(random_floats(m * out)) {
    next_weights();  // The first call fills the pool, which must not be timed.
    report_flops(state, 2 * m * out * in);
  }

  float* next_weights() {
    static const Buffer pool = random_floats(kPoolFloats);
    static int64_t used = 0;
    if (used + out * in > kPoolFloats) used = 0;
    return &pool[std::exchange(used, used + out * in)];
  }

  const int64_t m, out, in;
  const Buffer x, y;
};

void forward(benchmark::State& state, DType dtype) {
  Gemm g(state);
  while (state.KeepRunning()) {
    fastest().linear(g.x.get(), g.m, {g.next_weights(), dtype, g.out, g.in}, nullptr, g.y.get());
  }
  state.SetBytesProcessed(state.iterations() * byte_size(dtype, g.out * g.in));
}

void linear(benchmark::State& state) { forward(state, DType::f32); }
void linear_bf16(benchmark::State& state) { forward(state, DType::bf16); }

void input_grad(benchmark::State& state) {
  Gemm g(state);
  while (state.KeepRunning()) {
    fastest().linear_input_grad(g.y.get(), g.m, {g.next_weights(), DType::f32, g.out, g.in},
                                nullptr, g.x.get());
  }
}

void weight_grad(benchmark::State& state) {
  Gemm g(state);
  while (state.KeepRunning()) {
    fastest().linear_weight_grad(g.y.get(), g.x.get(), g.m, g.out, g.in, g.next_weights());
  }
}

template <int64_t... kTokens>
void shapes(benchmark::internal::Benchmark* b) {
  b->ArgNames({"m", "out", "in"})->UseRealTime()->Unit(benchmark::kMicrosecond);
  for (const int64_t m : {kTokens...}) {
    b->Args({m, kKvHeads * kHeadDim, kHidden})->Args({m, kHidden, kHidden});
    b->Args({m, kMlp, kHidden})->Args({m, kHidden, kMlp});
    if (m <= 256) b->Args({m, kVocabulary, kHidden});  // The head runs in chunks.
  }
}

BENCHMARK(linear)->Apply(shapes<1, 2, 4, 8, 16, 32, 64, 256, 512, 4096>);
BENCHMARK(linear_bf16)->Apply(shapes<1, 2, 4, 16, 32, 512>);
BENCHMARK(input_grad)->Apply(shapes<1, 4, 8, 64, 256, 512, 4096>);
BENCHMARK(weight_grad)->Apply(shapes<64, 256, 512, 4096>);

}  // namespace
}  // namespace treadle::cpu
