// What the host and the kernel agree on.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

namespace kiln::gemm {

constexpr int kSlab = 64;  // columns of k in one swizzled row of shared memory
constexpr int kSlabBytes = 2 * kSlab;
constexpr int kGroupRows = 64;      // weight rows that a warpgroup multiplies
constexpr int kLoaderThreads = 64;  // the weight warp and the activation warp

// Sums are exchanged and stored in patches of 16 rows by 8 tokens: one float4 in each lane of a warp.
constexpr int kPatchRows = 16, kPatchTokens = 8, kPatchBytes = 32 * sizeof(float4);

// As many warpgroups as leave registers for two blocks on a multiprocessor: this grid's and the next one's.
template <typename Out>
constexpr int kMaxGroups = std::is_same_v<Out, float> ? 1 : 3;

struct Params {
  void* out;
  int tokens, n;
  int upper_rows, upper_tiles;       // of the first weight; a second one's outputs follow its own
  int rows;                          // of the weight, per block
  int depth;                         // slabs per step; a step fills one stage of the ring
  int stages;                        // in the ring
  int steps, longer_blocks;          // per block; the first `longer_blocks` of a cluster take one more
  int window;                        // steps of the weight that may be on their way at once; at most `stages`
  int prefetch;                      // steps beyond the ring that are fetched into L2 while x is awaited
  int lead;                          // the next grid may start when this many steps are left
  uint32_t weight_stage, x_stage;    // bytes
  uint32_t x_ring, inbox, barriers;  // offsets in shared memory; the weight ring is at 0
};

}  // namespace kiln::gemm
