// The product that follows attention: each head's 512 latent columns times its own value weights.
//
// It is too small to be anything but latency. So the weights go to registers while attention still runs, and every
// input is then asked for at once. A block takes 64 outputs of one head, and a warp 32 of them over 128 inputs.
#pragma once

#include "tile.cuh"

namespace kiln::attention {

constexpr int kValue = 256;  // a head's outputs
constexpr int kValueGroups = 2, kValueQuarters = 4, kValueThreads = 32 * kValueGroups * kValueQuarters;
constexpr int kValueTileTokens = 16, kMaxValueTiles = 4;

struct ValueCall {
  Query latent;
  const __nv_bfloat16* weights;  // [heads, outputs, inputs]
  int64_t weight_head_stride, weight_row_stride;
  __nv_bfloat16* out;
  int64_t out_token_stride, out_head_stride;
  int tokens;
};

// Each warp's sums for 16 tokens and 32 outputs.
using ValueTile = float4[kValueGroups][kValueQuarters][4][32];

template <int Tiles>
__global__ void __launch_bounds__(kValueThreads, 1) project_values(const __grid_constant__ ValueCall call) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto* shares = reinterpret_cast<ValueTile*>(memory);
  constexpr int kRuns = kLatent / kValueQuarters / 32;
  const int head = blockIdx.y, warp = warp_index(), lane = threadIdx.x % 32;
  const int group = warp % kValueGroups, quarter = warp / kValueGroups;
  const int first_output = 32 * (blockIdx.x * kValueGroups + group), first_input = 32 * kRuns * quarter + lane % 4 * 8;
  let_next_grid_start();

  // As in `Scorer`, a lane takes eight inputs in a row. The outputs are dealt so that it ends with eight in a row too.
  uint4 weights[4][kRuns];
#pragma unroll
  for (int strip = 0; strip < 4; ++strip) {
    const int output = first_output + lane / 8 * 8 + 2 * strip + lane / 4 % 2;
    const auto* row = call.weights + head * call.weight_head_stride + output * call.weight_row_stride + first_input;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) weights[strip][run] = load_vector(row + 32 * run);
  }
  const __nv_bfloat16* rows[2 * Tiles];
#pragma unroll
  for (int i = 0; i < 2 * Tiles; ++i) {
    const int token = min(8 * i + lane / 4, call.tokens - 1);
    rows[i] = call.latent.data + token * call.latent.token_stride + head * call.latent.head_stride + first_input;
  }
  __syncthreads();  // or the compiler would wait first, and load the weights afterwards
  wait_for_previous_grid();

  uint4 inputs[2 * Tiles][kRuns];
#pragma unroll
  for (int i = 0; i < 2 * Tiles; ++i) {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) inputs[i][run] = load_vector(rows[i] + 32 * run);
  }
  if (call.tokens < 1) __trap();  // without a branch here, the compiler would start on the first loads before the last
#pragma unroll
  for (int tile = 0; tile < Tiles; ++tile) {
    float4 sums[4] = {};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const uint4 upper = inputs[2 * tile][run], lower = inputs[2 * tile + 1][run];
#pragma unroll
      for (int strip = 0; strip < 4; ++strip) {
        multiply_add(sums[strip], {upper.x, lower.x, upper.y, lower.y}, weights[strip][run].x, weights[strip][run].y);
        multiply_add(sums[strip], {upper.z, lower.z, upper.w, lower.w}, weights[strip][run].z, weights[strip][run].w);
      }
    }
#pragma unroll
    for (int strip = 0; strip < 4; ++strip) shares[tile][group][quarter][strip][lane] = sums[strip];
  }
  __syncthreads();

  static_assert(Tiles <= kValueQuarters);
  const int tile = quarter, token = kValueTileTokens * tile + lane / 4;
  if (tile >= Tiles) return;
  uint32_t upper[4], lower[4];
#pragma unroll
  for (int strip = 0; strip < 4; ++strip) {
    float4 sum = shares[tile][group][0][strip][lane];
#pragma unroll
    for (int other = 1; other < kValueQuarters; ++other) {
      const float4 share = shares[tile][group][other][strip][lane];
      sum.x += share.x, sum.y += share.y, sum.z += share.z, sum.w += share.w;
    }
    upper[strip] = round_pair(sum.x, sum.y), lower[strip] = round_pair(sum.z, sum.w);
  }
  const auto store = [&](int to, const uint32_t (&pairs)[4]) {
    auto* out = call.out + to * call.out_token_stride + head * call.out_head_stride + first_output + lane % 4 * 8;
    if (to < call.tokens) *reinterpret_cast<uint4*>(out) = {pairs[0], pairs[1], pairs[2], pairs[3]};
  };
  store(token, upper);
  store(token + 8, lower);
}

}  // namespace kiln::attention
