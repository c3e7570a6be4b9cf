// What one call works on, and how a block lays it out in shared memory.
#pragma once

#include <cuda.h>
#include <cuda_bf16.h>

#include <cstdint>

namespace kiln::attention {

constexpr int kHeads = 16;    // the tensor cores' 16 rows; with fewer heads, the last is repeated
constexpr int kLatent = 512;  // a row's first columns, which are key and value at once
constexpr int kRope = 64;     // its last ones, which are only key
constexpr int kRowBytes = 2 * (kLatent + kRope);
constexpr int kLineBytes = 128, kRowLines = kRowBytes / kLineBytes;
constexpr int kMaxSelected = 2048;
constexpr int kMaxSplits = 16;

constexpr int kTileRows = 32, kTileBytes = kTileRows * kRowBytes;
constexpr int kStages = 4;  // tiles in a block's ring; at 64k three are slower, and five no faster

// A tile passes through four teams of warps, from the last to the first.
enum Team { kSumTeam, kWeighTeam, kScoreTeam, kFetchTeam, kTeams };
constexpr int kTeamWarps = 4, kTeamThreads = 32 * kTeamWarps, kThreads = kTeams * kTeamThreads;

// Results move in strips of 8 columns.
constexpr int kStrips = kLatent / 8, kWarpStrips = kStrips / kTeamWarps;

// The largest score before any row is seen. It is finite, so that differences with it are never NaN.
constexpr float kNoScore = -1e30f;

struct Query {
  const __nv_bfloat16* data;
  int64_t token_stride, head_stride;
};

// 16 heads by 8 columns, as the tensor cores leave them. Lane l has column 2 (l % 4) and the next: of head l / 4 in x
// and y, and of head l / 4 + 8 in z and w. The padding keeps one head's strips apart in the banks.
constexpr int kStripVectors = 32 + 4;
using Strip = float4[kStripVectors];

// For heads h and h + 8: the largest score, in powers of 2, and the sum of the weights relative to it.
using Weights = float4[kHeads / 2];

// Attention over some of a token's rows, not yet divided by the sum of the weights.
struct Partial {
  Strip strips[kStrips];
  Weights weights;
};

// A tile's dot products over each half of the columns.
struct alignas(16) Scores {
  float halves[2][kHeads][kTileRows];

  // Where a head keeps a row. Four heads then have it in different banks.
  static __device__ __forceinline__ int place(int head, int row) { return row ^ head % 4 * 8; }
};

// One head's softmax over a tile. At 80 bytes, eight of them start in different banks.
struct alignas(16) WeighedHead {
  __nv_bfloat16 weights[kTileRows];
  float2 scaling;  // the largest score so far, and the factor that brings the earlier sums to it
};
using Weighed = WeighedHead[kHeads];

struct Call {
  CUtensorMap rows;  // the cache, in boxes of one row
  Query latent, rope;
  const uint8_t* cache;
  const int32_t* indices;
  const int32_t* counts;
  __nv_bfloat16* out;
  Partial* partials;  // one for each block, or null if a token's blocks are a cluster
  int64_t index_stride;
  uint64_t eviction;  // how L2 treats the rows that are fetched
  int cache_rows, tokens, heads, selected, splits;
  int share;  // the strips that a block of a cluster finishes; the last blocks may have fewer
  float scale_log2;

  __host__ __device__ bool clustered() const { return splits > 1 && !partials; }
};

// A block's shared memory, for up to `Splits` blocks a token.
template <int Splits>
struct Shared {
  static constexpr int kSplits = Splits;

  uint8_t ring[kStages][kTileBytes];
  Scores scores[kStages];
  Weighed softmax[kStages];
  // The strips that this block finishes: `Call::share` of them from each block of its cluster. The merge reads past them.
  alignas(128) Strip strips[Splits <= 2 ? kStrips : kStrips + kMaxSplits];
  Weights weights[Splits];
  uint32_t present[kStages][kTeamWarps];  // a bit for each of the eight rows that a warp fetched
  uint64_t fetched[kStages], scored[kStages], weighed[kStages], freed[kStages], delivered;
};

// Where a tile's row lies among its eight. The swizzle then puts neighbours in different halves of the banks.
__host__ __device__ constexpr int place_of(int row) { return row / 8 * 8 + row % 2 * 4 + row % 8 / 2; }

// Where the copy engine's 128-byte swizzle leaves 16 bytes of a tile. Eight rows on, the pattern repeats.
__device__ __forceinline__ int chunk_offset(int row, int line, int chunk) {
  const int at = place_of(row) * kRowLines + line;
  return at * kLineBytes + (chunk ^ at % 8) * 16;
}

}  // namespace kiln::attention
