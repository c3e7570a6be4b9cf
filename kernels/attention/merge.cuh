// Joins partial results, in shared or in global memory, and writes the output.
#pragma once

#include "tile.cuh"

namespace kiln::attention {

constexpr int kMergeWarps = kHeads / 2;

// What a token's blocks found for some strips. The strides, from one block's to the next's, count float4s.
struct Parts {
  const Strip* strips;
  const Weights* weights;
  int strip_stride, weight_stride;
};

// A warp finishes the heads `head` and `head + 8` in `count` strips from `first` on. It reads 8 `Each` strips of up
// to `Splits` blocks, once `wait` returns. Nothing overlaps what follows the wait, so that has no loop or branch.
template <int Splits, int Each, class Wait>
__device__ __forceinline__ void merge(const Call& call, int token, int head, int first, int count, Parts parts, Wait wait) {
  const int lane = threadIdx.x % 32;
  const float4 *values = &parts.strips[lane / 4][kept(4 * head + lane % 4)], *weights = &parts.weights[0][head];
  auto* out = reinterpret_cast<uint32_t*>(call.out + (int64_t{token} * call.heads + head) * kLatent + 8 * first) + lane;
  const int upper_count = kept(head < call.heads ? count - lane / 4 : 0);
  const int lower_count = kept(head + 8 < call.heads ? count - lane / 4 : 0);
  asm volatile("" : "+l"(out));
  wait();

  float4 own[Splits], parts_of[Splits][Each];
  float up = kNoScore, low = kNoScore;
#pragma unroll
  for (int split = 0; split < Splits; ++split) {
    const int from = min(split, call.splits - 1);
    own[split] = weights[from * parts.weight_stride];
#pragma unroll
    for (int i = 0; i < Each; ++i) parts_of[split][i] = values[from * parts.strip_stride + 8 * i * kStripVectors];
    up = fmaxf(up, own[split].x), low = fmaxf(low, own[split].z);
  }
  float4 sums[Each] = {};
  float2 totals = {};
#pragma unroll
  for (int split = 0; split < Splits; ++split) {
    const float repeated = split < call.splits ? 0 : INFINITY;
    const float upper = power_of_2(own[split].x - up - repeated), lower = power_of_2(own[split].z - low - repeated);
    totals.x += upper * own[split].y, totals.y += lower * own[split].w;
#pragma unroll
    for (int i = 0; i < Each; ++i) {
      const float4 part = parts_of[split][i];
      sums[i].x += upper * part.x, sums[i].y += upper * part.y, sums[i].z += lower * part.z, sums[i].w += lower * part.w;
    }
  }
  // The largest weight is 1, unless the token has no rows. Then it gets zeros.
  const float upper = reciprocal(fmaxf(totals.x, 1)), lower = reciprocal(fmaxf(totals.y, 1));
#pragma unroll
  for (int i = 0; i < Each; ++i) {
    scale_heads(sums[i], upper, lower);
    store_if(8 * i < upper_count, out + 32 * i, __uint_as_float(round_pair(sums[i].x, sums[i].y)));
    store_if(8 * i < lower_count, out + 32 * i + 8 * kLatent / 2, __uint_as_float(round_pair(sums[i].z, sums[i].w)));
  }
}

}  // namespace kiln::attention
