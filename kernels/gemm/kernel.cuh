// out[tokens, n] = x[tokens, k] weight[n, k]^T for at most 64 tokens, where reading the weight is the cost.
//
// A block takes `rows` rows of the weight and one slice of k; the blocks of a cluster share those rows and
// split k between them. Splitting k keeps the tiles tall, and so keeps the re-reading of x small.
//
//   weight warp      streams weights into a ring of stages, starting before the previous grid has finished
//   activation warp  waits for the previous grid, then streams x into the same stages
//   warpgroups       multiply 64 rows each, with the weight as wgmma's wide operand and tokens as the narrow
//
// There are no atomics and no workspace: the bits never vary, and concurrent calls share nothing.
#pragma once

#include "output.cuh"
#include "pipeline.cuh"

namespace kiln::gemm {

// Tensor cores truncate as they accumulate. Rounding to BF16 hides that; a float32 result would show it, so
// there the four instructions of a slab feed four sums, each a quarter as long.
template <typename Out>
constexpr int kChains = std::is_same_v<Out, float> ? 4 : 1;

// The grid is (splits of k, tiles of rows), and a cluster spans the first dimension.
template <int Tokens, typename Out>
__global__ __launch_bounds__(128 * kMaxGroups<Out> + kLoaderThreads, 2) void decode_gemm(
    const __grid_constant__ CUtensorMap upper_map, const __grid_constant__ CUtensorMap lower_map,
    const __grid_constant__ CUtensorMap x_map, const Params p) {
  extern __shared__ __align__(1024) unsigned char shared[];
  const uint32_t base = shared_address(shared);
  const int warp = warp_index(), math_warps = (blockDim.x - kLoaderThreads) / 32;
  const int rank = blockIdx.x, splits = gridDim.x;
  const bool lower = blockIdx.y >= p.upper_tiles;
  const CUtensorMap& weight_map = lower ? lower_map : upper_map;
  const int first_row = (blockIdx.y - (lower ? p.upper_tiles : 0)) * p.rows;
  const Ring ring{base + p.barriers, p.stages, p.depth, rank * p.steps + min(rank, p.longer_blocks),
                  p.steps + (rank < p.longer_blocks)};

  if (elect_one()) {
    if (warp == math_warps) prefetch_tensor_map(weight_map);
    if (warp == math_warps + 1) prefetch_tensor_map(x_map), barrier_init(ring.inbox_full(), 1);
    // A warp initialises barriers one at a time, so all warps share the work.
#pragma unroll 1
    for (int stage = warp; stage < p.stages; stage += math_warps + 2) {
      barrier_init(ring.weights_full(stage), 1);
      barrier_init(ring.x_full(stage), 1);
      barrier_init(ring.empty(stage), math_warps);
    }
    fence_barrier_init();
  }
  __syncthreads();
  if (splits > 1) cluster_arrive();

  if (warp >= math_warps) {
    if (warp == math_warps) {
      if (elect_one()) load_weights(ring, p, weight_map, first_row, base);
    } else {
      if (elect_one()) load_activations(ring, p, x_map, base + p.x_ring);
    }
    __syncwarp();
    if (splits > 1) cluster_wait();
    return;
  }

  constexpr int kPatches = Tokens / kPatchTokens;
  const int first_output = first_row + (lower ? p.upper_rows : 0);
  const Seat seat{warp, math_warps, rank, splits, first_output, min(first_output + p.rows, lower ? p.n : p.upper_rows),
                  shared + p.inbox + threadIdx.x % 32 * sizeof(float4), ring.inbox_full()};
  const WarpOutput<kPatches, Out> by_warp(p, seat);
  DealtOutput<kPatches, Out> dealt;
  if (splits > 1) {
    if (splits > 2) dealt.prepare(seat);
    const int patches = splits > 2 ? dealt.expected_patches(seat) : by_warp.expected_patches(seat);
    if (threadIdx.x == 0) barrier_arrive_expecting(ring.inbox_full(), patches * kPatchBytes);
  }

  // When `rows` is no multiple of 64 the last warpgroup reads past the tile, into sums that are never stored.
  float chains[kChains<Out>][Tokens / 2] = {};
  multiply<Tokens>(ring, p, base + warp / 4 * kGroupRows * kSlabBytes, base + p.x_ring, chains);
  // Every block is running, and its inbox is ready. Not before the product: racecheck holds a warp here until its
  // whole block has come, and the loaders come only when the ring has been emptied for their last step.
  if (splits > 1) cluster_wait();

  const auto sum = [&](int i) {
    if constexpr (kChains<Out> == 1) return chains[0][i];
    else return (chains[0][i] + chains[1][i]) + (chains[2][i] + chains[3][i]);
  };
  float4 sums[kPatches];
#pragma unroll
  for (int j = 0; j < kPatches; ++j) sums[j] = {sum(4 * j), sum(4 * j + 1), sum(4 * j + 2), sum(4 * j + 3)};
  if (splits > 2) dealt.finish(p, seat, sums);
  else by_warp.finish(seat, sums);
}

}  // namespace kiln::gemm
