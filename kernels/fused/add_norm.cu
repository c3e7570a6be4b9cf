// torch.ops.kiln_fused.add_norm: residual += x, then x = RMSNorm(residual). A block takes a token.
#include "call.h"

namespace kiln::fused {
namespace {

constexpr int kThreads = 256, kPieces = kHidden / 8 / kThreads;

__global__ void __launch_bounds__(kThreads) add_and_norm(Rows<bf16> x, Rows<bf16> residual, const bf16* weight,
                                                         float epsilon) {
  let_next_grid_start();
  const auto at = [](int piece) { return 8 * (piece * kThreads + threadIdx.x); };
  Packed<8> weights[kPieces], sums[kPieces], added[kPieces];
#pragma unroll
  for (int i = 0; i < kPieces; ++i) weights[i] = Packed<8>::at(weight + at(i));
  wait_for_previous_grid();
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
    sums[i] = Packed<8>::at(residual[blockIdx.x] + at(i)), added[i] = Packed<8>::at(x[blockIdx.x] + at(i));
  }
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kPieces; ++i) {
#pragma unroll
    for (int j = 0; j < 8; ++j) sums[i].each[j] += added[i].each[j];
    sums[i].store(residual[blockIdx.x] + at(i));
    squares += sums[i].squares();
  }
  const float factor = rsqrtf(block_sum<kThreads>(squares) * (1.0f / kHidden) + epsilon);
#pragma unroll
  for (int i = 0; i < kPieces; ++i) sums[i].scaled(factor, weights[i]).store(x[blockIdx.x] + at(i));
}

void add_norm(Tensor x, Tensor residual, Tensor weight, double epsilon) {
  const Call call(x, "x");
  call.launch(add_and_norm, {dim3(call.tokens), kThreads}, call.rows<bf16>(x, "x", {call.tokens, kHidden}),
              call.rows<bf16>(residual, "residual", {call.tokens, kHidden}),
              call.whole<bf16>(weight, "weight", {kHidden}), static_cast<float>(epsilon));
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(kiln_fused, library) {
  library.def("add_norm(Tensor! x, Tensor! residual, Tensor weight, float epsilon) -> ()");
}

// Here and in the other files for every backend, so that a tensor on the CPU gets the checks' message.
STABLE_TORCH_LIBRARY_IMPL(kiln_fused, CompositeExplicitAutograd, library) {
  library.impl("add_norm", TORCH_BOX(&add_norm));
}

}  // namespace kiln::fused
