// Work of unequal lengths, laid end to end on a line and cut into one stretch for each block.
#pragma once

#include "glm.cuh"

namespace kiln::fused {

// The part of one item that falls to this block.
struct Segment {
  int number, item;
  int first, count;  // of the item's steps
  int first_turn;    // steps that the block takes before these
};

// By whole warps. `ends` has where each item ends on the line.
template <class Visit>
__device__ __forceinline__ void for_each_segment(const int* ends, int items, Visit visit) {
  const uint32_t total = ends[items - 1], share = (total + gridDim.x - 1) / gridDim.x;
  const int begin = blockIdx.x * share, end = min(begin + share, total);
  int before = 0;
  for (int i = 0; i < items; i += 32) before += i + threadIdx.x % 32 < items && ends[i + threadIdx.x % 32] <= begin;
  int item = __reduce_add_sync(kAllLanes, before);
#pragma unroll 1
  for (int at = begin, number = 0; at < end; ++item) {
    const int start = item ? ends[item - 1] : 0, stop = min(ends[item], end);
    if (stop > at) visit(Segment{number++, item, at - start, stop - at, at - begin});
    at = stop;
  }
}

}  // namespace kiln::fused
