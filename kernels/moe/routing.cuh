// Sorts tokens by expert. Every block does this for itself, which is quicker than waiting for a kernel to.
//
// A row is one token at one expert; rows are ordered by expert, then token. A group is up to 16 consecutive rows
// of one expert, and is served by one pass over that expert's weights.
#pragma once

#include <cstdint>

#include "handover.cuh"
#include "operands.cuh"

namespace kiln::moe {

constexpr int kMaxTokens = 256;
constexpr int kGroupRows = 16;
constexpr int kMaxRows = kMaxTokens * kMaxTopK;

struct alignas(4) Group {
  uint16_t first_row;
  uint8_t rows;
  uint8_t expert;
};

// A group's time is mostly that of its weights, but each row adds a little. Were all groups counted alike, the
// layer would wait for the few blocks that hold a popular expert.
constexpr int kGroupCost = 56;
__device__ __forceinline__ int cost_of(int groups, int rows) { return kGroupCost * groups + rows; }

// Where a route's results lie, for the kernels that do not sort.
struct alignas(8) Place {
  int16_t row;  // negative if the route names no expert
  uint8_t row_in_group, group_rows;
  uint16_t cost_before_group, total_cost;
};

// Lives in shared memory. All threads of the block call `clear`, then synchronise, then call `sort`.
struct Routing {
  // A set has no order of arrival, so every block and every run numbers the rows alike. It also makes one row
  // of an expert that a token names twice.
  uint32_t token_sets[kMaxTokens / 32][kMaxExperts];
  uint32_t starts[kMaxExperts];  // first row << 16 | first group
  uint32_t warp_totals[kMaxExperts / 32];
  Group group[kMaxExperts + kMaxRows / kGroupRows];
  uint8_t token_of_row[kMaxRows];
  int groups, total_cost;

  __device__ int cost_before(int index) const { return cost_of(index, group[index].first_row); }

  __device__ void clear(const Routes& routes) {
    if (threadIdx.x >= kMaxExperts) return;
    for (int word = 0; 32 * word < routes.tokens; ++word) token_sets[word][threadIdx.x] = 0;
  }

  // Also writes `places`, unless that is null, and hands them on with all else that the block can see.
  __device__ void sort(const Routes& routes, Place* places) {
    const int count = routes.tokens * routes.top_k;
    for (int route = threadIdx.x; route < count; route += blockDim.x) {
      const uint32_t expert = routes.ids[route], token = route / routes.top_k;
      if (expert < routes.experts) atomicOr(&token_sets[token / 32][expert], 1u << token % 32);
    }
    __syncthreads();
    form_groups(routes.tokens);
    __syncthreads();
    for (int route = threadIdx.x; route < count; route += blockDim.x) {
      const uint32_t expert = routes.ids[route], token = route / routes.top_k;
      Place place{-1};
      if (expert < routes.experts) {
        const int rank = tokens_before(token, expert);
        place.row = (starts[expert] >> 16) + rank;
        const int index = (starts[expert] & 0xFFFF) + rank / kGroupRows;
        place.row_in_group = rank % kGroupRows;
        place.group_rows = group[index].rows;
        place.cost_before_group = cost_before(index);
        place.total_cost = total_cost;
        token_of_row[place.row] = token;
      }
      if (places) places[route] = place;
    }
    if (places) hand_on();
    __syncthreads();
  }

 private:
  __device__ int tokens_before(int token, int expert) const {
    int count = 0;
#pragma unroll 1
    for (int word = 0; 32 * word < token; ++word) {
      const int bits = token - 32 * word;
      count += __popc(token_sets[word][expert] & (bits < 32 ? (1u << bits) - 1 : ~0u));
    }
    return count;
  }

  // One thread an expert. Rows and groups share a word, so that one prefix sum numbers both.
  __device__ void form_groups(int tokens) {
    const int expert = threadIdx.x, lane = expert % 32, warp = expert / 32;
    const bool active = expert < kMaxExperts;
    const int rows = active ? tokens_before(tokens, expert) : 0;
    const uint32_t own = rows << 16 | (rows + kGroupRows - 1) / kGroupRows;
    uint32_t end = own;
    for (int distance = 1; distance < 32; distance *= 2) {
      const uint32_t before = __shfl_up_sync(0xffffffff, end, distance);
      if (lane >= distance) end += before;
    }
    if (active && lane == 31) warp_totals[warp] = end;
    __syncthreads();
    if (!active) return;
    end += __reduce_add_sync(0xffffffff, lane < warp ? warp_totals[lane] : 0);
    const uint32_t start = starts[expert] = end - own;
#pragma unroll 1
    for (int row = 0; row < rows; row += kGroupRows) {
      group[(start & 0xFFFF) + row / kGroupRows] = {static_cast<uint16_t>((start >> 16) + row),
                                                    static_cast<uint8_t>(min(rows - row, kGroupRows)),
                                                    static_cast<uint8_t>(expert)};
    }
    if (expert == kMaxExperts - 1) groups = end & 0xFFFF, total_cost = cost_of(groups, end >> 16);
  }
};

}  // namespace kiln::moe
