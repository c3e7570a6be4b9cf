// The small kernels that follow each projection. A thread takes four sums that lie side by side.
// Both find their pieces before they wait, while the projection still runs.
#pragma once

#include "../common/ptx.cuh"
#include "handover.cuh"
#include "schedule.cuh"
#include "shared_expert.cuh"

namespace kiln::moe {

constexpr int kFinishThreads = 128;

// Up to here a row has many pieces and the GPU has registers to spare, so it pays to fetch more at once.
constexpr int kFewTokens = 16;

__device__ __forceinline__ Place load_place(const Place* place) {
  const uint2 bits = __ldcg(reinterpret_cast<const uint2*>(place));
  return reinterpret_cast<const Place&>(bits);
}

__device__ __forceinline__ void store_rounded(__nv_bfloat16* row, int position, float4 values) {
  const float each[] = {values.x, values.y, values.z, values.w};
  __nv_bfloat16* first = row + output_at(position);
#pragma unroll
  for (int i = 0; i < 4; ++i) first[output_at(i)] = __float2bfloat16_rn(each[i]);
}

__device__ __forceinline__ float swiglu(float gate, float up) { return gate / (1.0f + expf(-gate)) * up; }

__device__ __forceinline__ void add_scaled(float4& sum, float scale, float4 value) {
  sum = {fmaf(scale, value.x, sum.x), fmaf(scale, value.y, sum.y), fmaf(scale, value.z, sum.z),
         fmaf(scale, value.w, sum.w)};
}

// activations[row] = silu(gate) * up. With many tokens, few registers let its blocks sit beside those of gate and
// up: down cannot start until they all have. The grid's first blocks, if any, work for the shared expert.
template <bool FewTokens>
__global__ void __maxnreg__(FewTokens ? 96 : 40)
    activate(Plan plan, const Place* places, int routes, __nv_bfloat16* activations, SharedDown shared) {
  hand_on();
  let_next_grid_start();
  const int width = plan.outputs / 2, block = blockIdx.x - shared.blocks;
  if (block < 0) return shared.multiply<2, FewTokens ? 4 : 1>(width);
  const int index = 4 * (block * kFinishThreads + threadIdx.x);
  const int route = index / width, position = index % width;
  const Place place = route < routes ? load_place(places + route) : Place{-1};
  const Pieces pieces[] = {{plan, place, position}, {plan, place, width + position}};
  wait_for_previous_grid();
  if (place.row < 0) return;
  float4 gate{}, up{};
  gather<FewTokens ? 6 : 3>(plan, pieces, [&](int i, float4 piece) { add_scaled(i ? up : gate, 1.0f, piece); });
  store_rounded(activations + place.row * width, position,
                {swiglu(gate.x, up.x), swiglu(gate.y, up.y), swiglu(gate.z, up.z), swiglu(gate.w, up.w)});
}

// result[token] = the weighted sum of its experts' outputs, added to the shared expert's if that is there.
// The grid is (outputs / 512, tokens).
template <bool FewTokens>
__global__ void __launch_bounds__(kFinishThreads, 4)
    combine(Plan plan, const Place* places, const float* route_weights, int top_k, __nv_bfloat16* result, bool add) {
  let_next_grid_start();
  take_over();
  const int token = blockIdx.y, position = 4 * (blockIdx.x * kFinishThreads + threadIdx.x);
  // Most blocks start only when down has left, so this is on the critical path. A block lies within one panel, and its
  // threads' pieces differ only by their positions: a lane finds one route's, and tells the others.
  const int lane = threadIdx.x % 32, route = token * top_k + lane;
  const Place place = lane < top_k ? load_place(places + route) : Place{-1};
  const float weight = lane < top_k ? __ldcg(route_weights + route) : 0.0f;
  const Pieces found(plan, place, 4 * blockIdx.x * kFinishThreads);
  Pieces pieces[kMaxTopK];
  float weights[kMaxTopK];
#pragma unroll
  for (int k = 0; k < kMaxTopK; ++k) {
    pieces[k].count = __shfl_sync(0xffffffff, found.count, k);
    pieces[k].in_sums = __shfl_sync(0xffffffff, found.in_sums, k) + 4 * threadIdx.x;
    pieces[k].in_spills = __shfl_sync(0xffffffff, found.in_spills, k) + 4 * threadIdx.x;
    weights[k] = __shfl_sync(0xffffffff, place.row < 0 ? 0.0f : weight, k);  // a padded row's may be NaN
  }
  wait_for_previous_grid();
  __nv_bfloat16* row = result + token * plan.outputs;
  __nv_bfloat16 there[4] = {};
#pragma unroll
  for (int i = 0; add && i < 4; ++i) there[i] = __ldcg(row + output_at(position) + output_at(i));
  float4 sum{};
  gather<FewTokens ? 2 : 1>(plan, pieces, [&](int k, float4 piece) { add_scaled(sum, weights[k], piece); });
  if (add) add_scaled(sum, 1.0f, {there[0], there[1], there[2], there[3]});
  store_rounded(row, position, sum);
}

}  // namespace kiln::moe
