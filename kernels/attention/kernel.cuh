// Sparse attention for at most one token in each row of the grid, split among the row's blocks.
#pragma once

#include "gather.cuh"
#include "merge.cuh"

namespace kiln::attention {

// By every thread of a team that has finished with a stage. racecheck follows this, and loses track of named barriers.
__device__ __forceinline__ void pass_on(uint64_t& barrier) { barrier_arrive(shared_address(&barrier)); }

// Returns once every block of the cluster is ready for what is sent to it. racecheck holds a warp here until its whole
// block has come, so every team comes before it needs another.
__device__ __forceinline__ void join_cluster(const Call& call) {
  if (call.clustered()) cluster_wait();
}

// Calls `work(stage, parity)` for each of a block's tiles.
template <class Work>
__device__ __forceinline__ void for_each_tile(const Selection& selection, int count, Work work) {
#pragma unroll 1
  for (unsigned tile = 0, at = selection.first; static_cast<int>(at) < count; ++tile, at += selection.step)
    work(tile % kStages, tile / kStages % 2);
}

// A warp fetches eight rows of each tile. Its lanes hold their indices for four tiles, and for the four after those.
template <class S>
__device__ __forceinline__ void fetch_tiles(const Selection& selection, S& shared, int warp, int lane) {
  const Call& call = selection.call;
  const int own = lane / 8 * selection.step + 8 * warp + lane % 8;
  wait_for_previous_grid();
  int32_t next = selection.index(selection.first + own);
  const int count = selection.count();
  unsigned tile = 0;
#pragma unroll 1
  for (int at = selection.first; at < count;) {
    const int32_t held = at + own < count && selection.names_a_row(next) ? next : -1;
    next = selection.index(at + own + 4 * selection.step);
#pragma unroll 1
    do {
      const int stage = tile % kStages;
      if (tile == kStages) join_cluster(call);
      if (tile >= kStages) wait_for_phase(shared.freed[stage], tile / kStages % 2 ^ 1);
      fetch_rows(call, held, tile % 4 * 8, shared_address(shared.ring[stage]) + 8 * warp * kRowBytes,
                 shared.present[stage][warp], shared_address(&shared.fetched[stage]));
      at += selection.step;
    } while (++tile % 4 && at < count);
  }
  let_next_grid_start();
  if (tile <= kStages) join_cluster(call);
}

template <class S>
__device__ __forceinline__ void score_tiles(const Selection& selection, S& shared, int token, int warp, int lane) {
  const Scorer scorer(selection.call, token, warp, lane);
  const int count = selection.count();
  join_cluster(selection.call);
  for_each_tile(selection, count, [&](int stage, int parity) {
    wait_for_phase(shared.fetched[stage], parity);
    scorer.score(shared.ring[stage], shared.scores[stage]);
    pass_on(shared.scored[stage]);
  });
}

template <class S>
__device__ __forceinline__ void weigh_tiles(const Selection& selection, S& shared, int warp, int lane) {
  Softmax softmax(warp, lane);
  wait_for_previous_grid();
  for_each_tile(selection, selection.count(), [&](int stage, int parity) {
    wait_for_phase(shared.fetched[stage], parity);
    const uint32_t present = shared.present[stage][softmax.row / 8] >> softmax.row % 8;
    wait_for_phase(shared.scored[stage], parity);
    softmax.weigh(shared.scores[stage], present, selection.call.scale_log2, shared.softmax[stage]);
    pass_on(shared.weighed[stage]);
  });
}

template <class S>
__device__ __forceinline__ Sums sum_tiles(const Selection& selection, S& shared, int warp, int lane) {
  Sums sums(warp, lane);
  wait_for_previous_grid();
  for_each_tile(selection, selection.count(), [&](int stage, int parity) {
    wait_for_phase(shared.fetched[stage], parity);
    wait_for_phase(shared.weighed[stage], parity);
    sums.add(shared_address(shared.ring[stage]), shared.softmax[stage], lane);
    pass_on(shared.freed[stage]);
  });
  return sums;
}

// Gives each strip to the block that finishes it. `block` is the one for the warp's first strip.
template <class S>
__device__ __forceinline__ void send_sums(const Call& call, S& shared, const Sums& sums, int split, int block, int warp, int lane) {
  const auto send = [&](int to, float4& slot, float4 value) {
    if (to == split) {
      slot = value;
    } else {
      send_to_block(address_in_block(shared_address(&slot), to), value, address_in_block(shared_address(&shared.delivered), to));
    }
  };
  static_assert(4 * kTeamWarps >= kMaxSplits);
  if (const int to = 4 * warp + lane % 4; to < call.splits) send(to, shared.weights[split][lane / 4], sums.weights());
  int place = warp * kWarpStrips - block * call.share;
  if (place + kWarpStrips <= call.share) {
    // One block gets them all, which saves a branch for each.
    Strip* slots = shared.strips + split * call.share + place;
    if (block == split) {
#pragma unroll
      for (int i = 0; i < kWarpStrips; ++i) slots[i][lane] = sums.strips[i];
    } else {
      const uint32_t first = address_in_block(shared_address(&slots[0][lane]), block);
      const uint32_t barrier = address_in_block(shared_address(&shared.delivered), block);
#pragma unroll
      for (int i = 0; i < kWarpStrips; ++i) send_to_block(first + i * sizeof(Strip), sums.strips[i], barrier);
    }
    return;
  }
#pragma unroll
  for (const float4& strip : sums.strips) {
    send(block, shared.strips[split * call.share + place][lane], strip);
    if (++place == call.share) place = 0, ++block;
  }
}

__device__ __forceinline__ void store_sums(Partial& partial, const Sums& sums, int warp, int lane) {
#pragma unroll
  for (int i = 0; i < kWarpStrips; ++i) partial.strips[warp * kWarpStrips + i][lane] = sums.strips[i];
  if (warp == 0 && lane % 4 == 0) partial.weights[lane / 4] = sums.weights();
}

// Takes the shortest merge that covers the cluster and its block's share.
template <class S, class Wait>
__device__ __forceinline__ void merge_sent(const Call& call, const S& shared, int token, int split, int count, int head, Wait wait) {
  const Parts parts{shared.strips, shared.weights, call.share * kStripVectors, kHeads / 2};
  const int first = split * call.share;
  if constexpr (S::kSplits == 2) {
    if (call.splits == 1) {
      merge<1, 8>(call, token, head, first, count, parts, wait);
    } else {
      merge<2, 4>(call, token, head, first, count, parts, wait);
    }
  } else if (call.splits <= 4) {
    merge<4, 3>(call, token, head, first, count, parts, wait);
  } else if (call.splits <= 7) {
    merge<7, 2>(call, token, head, first, count, parts, wait);
  } else if (call.splits <= 10) {
    merge<10, 1>(call, token, head, first, count, parts, wait);
  } else {
    merge<kMaxSplits, 1>(call, token, head, first, count, parts, wait);
  }
}

// A grid with more rows than tokens has idle rows at even intervals. They hold their multiprocessors until the work
// begins. Without them the busy blocks may be packed into a part of the chip, whose way to memory is too narrow.
template <class S>
__global__ void __launch_bounds__(kThreads, 1) attend(const __grid_constant__ Call call) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<S*>(memory);
  const int split = blockIdx.x, token = blockIdx.y * call.tokens / gridDim.y;
  const bool idle = (blockIdx.y + 1) * call.tokens < (token + 1) * gridDim.y;
  const int team = warp_index() / kTeamWarps, warp = warp_index() % kTeamWarps, lane = threadIdx.x % 32;
  const int own_strips = max(0, min(call.share, kStrips - split * call.share));
  if (idle) {
    let_next_grid_start();
    if (team <= kWeighTeam) prefetch_rows(call);
    wait_for_previous_grid();
    return;
  }

  if (team == kSumTeam && warp == 0 && elect_one()) {
    prefetch_tensor_map(call.rows);
    for (int stage = 0; stage < kStages; ++stage) {
      barrier_init(shared_address(&shared.fetched[stage]), kTeamWarps);
      barrier_init(shared_address(&shared.scored[stage]), kTeamThreads);
      barrier_init(shared_address(&shared.weighed[stage]), kTeamThreads);
      barrier_init(shared_address(&shared.freed[stage]), kTeamThreads);
    }
    barrier_init(shared_address(&shared.delivered), kTeamThreads + 1);
    const int from_each = own_strips * 32 * sizeof(float4) + sizeof(Weights);
    barrier_arrive_expecting(shared_address(&shared.delivered), (call.splits - 1) * from_each);
    fence_barrier_init();
  }
  __syncthreads();
  if (call.clustered()) cluster_arrive();

  const Selection selection(call, token, split);
  if (team <= kWeighTeam) {
    prefetch_rows(call);
    join_cluster(call);
  }
  if (team == kSumTeam) {
    const int first_block = warp * kWarpStrips / call.share;
    const Sums sums = sum_tiles(selection, shared, warp, lane);
    if (call.partials) {
      store_sums(call.partials[token * call.splits + split], sums, warp, lane);
    } else {
      send_sums(call, shared, sums, split, first_block, warp, lane);
      pass_on(shared.delivered);
    }
  } else if (team == kWeighTeam) {
    weigh_tiles(selection, shared, warp, lane);
  } else {
    if (team == kScoreTeam) {
      score_tiles(selection, shared, token, warp, lane);
    } else {
      fetch_tiles(selection, shared, warp, lane);
    }
    if (call.partials) return;
    merge_sent(call, shared, token, split, own_strips, warp_index() % kMergeWarps,
               [&] { wait_for_phase<true>(shared.delivered, 0); });
  }
}

// Finishes a call whose blocks were not clusters. A block takes eight strips of one token.
template <int Splits>
__global__ void __launch_bounds__(32 * kMergeWarps) combine(const __grid_constant__ Call call) {
  constexpr int kStride = sizeof(Partial) / sizeof(float4);
  const int first = blockIdx.x * 8, token = blockIdx.y;
  const Partial& partial = call.partials[token * call.splits];
  let_next_grid_start();
  merge<Splits, 1>(call, token, threadIdx.x / 32, first, 8, {partial.strips + first, &partial.weights, kStride, kStride},
                   [] { wait_for_previous_grid(); });
}

}  // namespace kiln::attention
