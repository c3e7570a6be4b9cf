// Brings a token's selected rows into shared memory.
#pragma once

#include "../common/ptx.cuh"
#include "operands.cuh"

namespace kiln::attention {

// A block's part of a token's indices. Tiles are dealt to the token's blocks in turn, so a short context spreads
// evenly too, and the indices can be read without waiting for their count.
struct Selection {
  const Call& call;
  const int32_t *indices, *stated_count;
  int first, step;  // the place of the block's first tile among the indices, and the distance to its next

  __device__ __forceinline__ Selection(const Call& call, int token, int split)
      : call(call),
        indices(call.indices + token * call.index_stride),
        stated_count(call.counts + token),
        first(split * kTileRows),
        step(call.splits * kTileRows) {}

  static __device__ __forceinline__ int32_t load(const int32_t* pointer) {
    int32_t value;
    asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(pointer) : "memory");
    return value;
  }

  __device__ __forceinline__ int count() const { return min(load(stated_count), call.selected); }

  __device__ __forceinline__ int32_t index(int at) const { return load(indices + min(at, call.selected - 1)); }

  __device__ __forceinline__ bool names_a_row(int32_t index) const {
    return static_cast<uint32_t>(index) < static_cast<uint32_t>(call.cache_rows);
  }
};

// Asks L2 for every token's first rows while the previous grid still runs. That grid may yet write the indices or
// the rows, so nothing read here is kept: a wrong index wastes a fetch, and L2 is where later writes land.
// The first two teams of every block take part, each warp with as few rows as it can.
__device__ __forceinline__ void prefetch_rows(const Call& call) {
  constexpr unsigned kRows = 96;  // more delay the rows that are needed first
  const unsigned block = blockIdx.y * gridDim.x + blockIdx.x, blocks = gridDim.y * gridDim.x;
  const unsigned each = (call.tokens * kRows + blocks - 1) / blocks;
  const unsigned slot = threadIdx.x % 32 * 2 * kTeamWarps + threadIdx.x / 32, job = block * each + slot;
  if (slot < each && job < call.tokens * kRows) {
    const Selection selection(call, job / kRows, 0);
    const int at = job % kRows, row = selection.index(at), count = selection.count();
    if (at < count && selection.names_a_row(row)) {
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(call.cache + uint64_t{kRowBytes} * row), "n"(kRowBytes)
                   : "memory");
    }
  }
  __syncwarp();
}

// Has the copy engine fetch the rows that eight lanes hold, from `lane` on. It fills row -1 with zeros, which matters
// though the row has no weight: what the ring or the cache holds instead may be NaN.
__device__ __forceinline__ void fetch_rows(const Call& call, int32_t held, int lane, uint32_t destination, uint32_t& present,
                                           uint32_t barrier) {
  const uint32_t found = __ballot_sync(0xffffffff, held >= 0) >> lane;
  int32_t rows[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) rows[i] = __shfl_sync(0xffffffff, held, lane + i);
  if (elect_one()) {
    present = found;
    barrier_arrive_expecting(barrier, 8 * kRowBytes);
#pragma unroll
    for (int i = 0; i < 8; ++i) load_box(destination + place_of(i) * kRowBytes, call.rows, 0, 0, rows[i], barrier, call.eviction);
  }
  __syncwarp();
}

// A phase that never ends is an error, not a hang.
template <bool FromCluster = false>
__device__ __forceinline__ void wait_for_phase(const uint64_t& barrier, uint32_t parity) {
  uint32_t done, tries = 0;
  do {
    if constexpr (FromCluster) {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;"
                   " selp.u32 %0, 1, 0, p; }"
                   : "=r"(done)
                   : "r"(shared_address(&barrier)), "r"(parity)
                   : "memory");
    } else {
      asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                   : "=r"(done)
                   : "r"(shared_address(&barrier)), "r"(parity)
                   : "memory");
    }
    if (++tries == 1u << 22) __trap();
  } while (!done);
  __syncwarp();
}

}  // namespace kiln::attention
