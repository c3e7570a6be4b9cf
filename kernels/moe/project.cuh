// One projection of all routed experts: gate and up together, or down. One block to a multiprocessor.
//
// One warp has the copy engine stream weights into a ring of shared memory, a second does the same for
// activations, and the others each decode and multiply their own columns. The ring runs on from one expert to
// the next, and no warp waits for another except through it.
#pragma once

#include "../common/ptx.cuh"
#include "schedule.cuh"

namespace kiln::moe {

// The copy engine needs no tensor map for consecutive bytes. Addresses and the count are multiples of 16.
__device__ __forceinline__ void load_bytes(uint32_t destination, const void* source, uint32_t bytes, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
      ::"r"(destination), "l"(source), "r"(bytes), "r"(barrier), "l"(kEvictFirst)
      : "memory");
}

// A thread's own copy of 16 bytes. The copy engine would spend longer on each token's short piece.
__device__ __forceinline__ void load_chunk(uint32_t destination, const uint4* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(destination), "l"(source) : "memory");
}

struct Bytes {
  const uint8_t* first;
  size_t count;
};

// This block's share of them.
__device__ __forceinline__ void prefetch_to_l2(Bytes bytes) {
  const uint32_t share = static_cast<uint32_t>(bytes.count / 128) / gridDim.x * 128;
  if (share == 0) return;
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(bytes.first + size_t{share} * blockIdx.x), "r"(share)
               : "memory");
}

// Three steps in flight saturate the memory. More only lengthen its queues, and measure slower.
constexpr int kStages = 3;

// A panel is `PanelTiles` tiles across, with a warp to multiply each, and a step is `StepTiles` tiles deep.
template <int PanelTiles, int StepTiles>
struct Shape {
  static constexpr int kPanelTiles = PanelTiles, kStepTiles = StepTiles;
  static constexpr int kThreads = 32 * (PanelTiles + 2);
  static constexpr int kPanelOutputs = PanelTiles * kTileOutputs;
  static constexpr int kStepInputs = StepTiles * kTileInputs;
  static constexpr int kStepChunks = kStepInputs / 8;
  static_assert(kThreads >= kMaxExperts && StepTiles % 4 == 0);

  struct alignas(128) Stage {
    uint4 weights[StepTiles][kPanelTiles][32];
    uint2 scales[StepTiles][kPanelTiles][8];
    uint4 inputs[kStepChunks][kGroupRows];
  };

  struct Shared {
    Stage stage[kStages];
    uint4 decoded_scales[PanelTiles][StepTiles][8];
    uint64_t full[kStages], empty[kStages];
    Routing routing;
  };

  // One warp's position in the ring.
  struct Cursor {
    Shared& shared;
    int index = 0;
    uint32_t lap = 0;

    __device__ Stage& stage() const { return shared.stage[index]; }
    __device__ uint32_t full() const { return shared_address(&shared.full[index]); }
    __device__ uint32_t empty() const { return shared_address(&shared.empty[index]); }
    __device__ void wait_until_full() const { barrier_wait(full(), lap); }
    __device__ void wait_until_empty() const { barrier_wait(empty(), lap ^ 1); }
    // An arrival alone can overtake loads that are queued behind other warps' stores, and the copy engine would
    // then refill the stage under them.
    __device__ void release() const {
      asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
      barrier_arrive(empty());
    }
    __device__ void advance() {
      if (++index == kStages) index = 0, lap ^= 1;
    }
  };
};

struct Projection {
  Routes routes;
  Matrices matrices;
  Plan plan;
  const __nv_bfloat16* inputs;  // by token for gate and up, by row for down
  Place* places;                // written by gate and up; null for down
  Bytes upcoming;               // fetched into L2 while memory would idle, before the routes are known

  __device__ bool is_first() const { return places != nullptr; }
};

template <class S>
__device__ __forceinline__ size_t first_tile(const Plan& plan, const Segment& segment, int step) {
  const size_t depth = (segment.group.expert * plan.item_steps + step) * S::kStepTiles;
  return (depth * plan.panels + segment.panel) * S::kPanelTiles;
}

template <class S>
__device__ __forceinline__ void stream_weights(const Projection& p, const Stretch& stretch, typename S::Cursor ring) {
  constexpr int kWeightBytes = S::kPanelTiles * kTileWeightBytes, kScaleBytes = S::kPanelTiles * kTileScaleBytes;
  stretch.for_each_segment([&](const Segment& segment) {
    for (int step = segment.first_step; step < segment.end_step; ++step, ring.advance()) {
      size_t tile = first_tile<S>(p.plan, segment, step);
      ring.wait_until_empty();
      barrier_arrive_expecting(ring.full(), S::kStepTiles * (kWeightBytes + kScaleBytes));
#pragma unroll
      for (int depth = 0; depth < S::kStepTiles; ++depth, tile += p.plan.panels * S::kPanelTiles) {
        load_bytes(shared_address(ring.stage().weights[depth]), p.matrices.weights + tile * kTileWeightBytes,
                   kWeightBytes, ring.full());
        load_bytes(shared_address(ring.stage().scales[depth]), p.matrices.scales + tile * kTileScaleBytes,
                   kScaleBytes, ring.full());
      }
    }
  });
}

// Two lanes to a row. The places of absent rows keep stale bytes, which reach only sums that nobody stores.
template <class S>
__device__ __forceinline__ void stream_inputs(const Projection& p, const Stretch& stretch, typename S::Cursor ring) {
  const int row = threadIdx.x % kGroupRows, parity = threadIdx.x / kGroupRows % 2;
  stretch.for_each_segment([&](const Segment& segment) {
    const bool present = row < segment.group.rows;
    int source = segment.group.first_row + (present ? row : 0);
    if (p.is_first()) source = ring.shared.routing.token_of_row[source];
    const uint4* chunks = reinterpret_cast<const uint4*>(p.inputs) + source * p.plan.item_steps * S::kStepChunks;
    for (int step = segment.first_step; step < segment.end_step; ++step, ring.advance()) {
      ring.wait_until_empty();
#pragma unroll
      for (int pair = 0; present && pair < S::kStepChunks / 2; ++pair) {
        const int chunk = 2 * pair + parity;
        load_chunk(shared_address(&ring.stage().inputs[chunk][row]), chunks + step * S::kStepChunks + chunk);
      }
      arrive_after_chunks(ring.full());
    }
  });
  wait_for_chunks();
}

// One warp's tiles of one step. `Octets` is the number of 8-token operands that each decoded weight meets.
template <class S, int Octets>
__device__ __forceinline__ void multiply_step(float (&sums)[Octets][4][4], const typename S::Stage& stage, int warp,
                                              uint4 (&decoded_scales)[S::kStepTiles][8]) {
  const int lane = threadIdx.x % 32;
  // Four lanes need each scale, so they share the decoding.
#pragma unroll
  for (int first = 0; first < S::kStepTiles; first += 4) {
    decoded_scales[first + lane / 8][lane % 8] = decode_scales(stage.scales[first + lane / 8][warp][lane % 8]);
  }
  __syncwarp();

  uint32_t inputs[Octets][4];
#pragma unroll
  for (int depth = 0; depth < S::kStepTiles; ++depth) {
#pragma unroll
    for (int octet = 0; depth % 2 == 0 && octet < Octets; ++octet) {
      load_inputs(inputs[octet], shared_address(&stage.inputs[2 * depth + lane / 8][8 * octet + lane % 8]));
    }
    const uint4 packed = stage.weights[depth][warp][lane], pairs = decoded_scales[depth][lane / 4];
    const uint32_t words[] = {packed.x, packed.y, packed.z, packed.w}, scales[] = {pairs.x, pairs.y, pairs.z, pairs.w};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      uint32_t weights[4];
      decode_weights(words[j], scales[j], weights);
#pragma unroll
      for (int octet = 0; octet < Octets; ++octet) {
        multiply_add(sums[octet][j], weights, inputs[octet][depth % 2 * 2], inputs[octet][depth % 2 * 2 + 1]);
      }
    }
  }
  __syncwarp();
}

template <class S, int Octets>
__device__ __forceinline__ void multiply_segment(const Projection& p, const Segment& segment, int warp,
                                                 typename S::Cursor& ring) {
  const int lane = threadIdx.x % 32;
  const float scale = p.matrices.global_scales[segment.group.expert];
  float sums[Octets][4][4] = {};
#pragma unroll 1
  for (int step = segment.first_step; step < segment.end_step; ++step, ring.advance()) {
    ring.wait_until_full();
    multiply_step<S>(sums, ring.stage(), warp, ring.shared.decoded_scales[warp]);
    ring.release();
  }

  const bool in_place = segment.first_step == 0;
  const int pitch = in_place ? p.plan.outputs : S::kPanelOutputs;
  float* target = in_place ? p.plan.sums + segment.group.first_row * pitch + segment.panel * S::kPanelOutputs
                           : p.plan.spills + blockIdx.x * kGroupRows * pitch;
  target += warp * kTileOutputs + lane / 4 * 4;
#pragma unroll
  for (int i = 0; i < 2 * Octets; ++i) {
    const int octet = i / 2, odd = i % 2, row = 8 * octet + lane % 4 * 2 + odd;
    if (row >= segment.group.rows) continue;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float *low = sums[octet][2 * half], *high = sums[octet][2 * half + 1];
      *reinterpret_cast<float4*>(target + row * pitch + 32 * half) = {scale * low[odd], scale * low[2 + odd],
                                                                      scale * high[odd], scale * high[2 + odd]};
    }
  }
}

// The cap on registers leaves room for blocks of the kernel that follows.
template <class S>
__global__ void __maxnreg__(S::kThreads > 512 ? 72 : 96) project(const __grid_constant__ Projection p) {
  extern __shared__ __align__(128) uint8_t memory[];
  auto& shared = *reinterpret_cast<typename S::Shared*>(memory);
  if (threadIdx.x < kStages) {
    barrier_init(shared_address(&shared.full[threadIdx.x]), 1 + 32);  // the two streaming warps
    barrier_init(shared_address(&shared.empty[threadIdx.x]), 32 * S::kPanelTiles);
    fence_barrier_init();
  }
  if (threadIdx.x == blockDim.x - 1) prefetch_to_l2(p.upcoming);
  shared.routing.clear(p.routes);
  if (threadIdx.x == 0 && !p.is_first()) hand_on();
  __syncthreads();

  // Gate and up hands the routes on once it has passed this wait, so down may read them and fill its ring with
  // weights at once. It waits where it first needs activations, and all that it writes comes after those.
  if (p.is_first()) wait_for_previous_grid();
  shared.routing.sort(p.routes, blockIdx.x == gridDim.x - 1 ? p.places : nullptr);

  const Stretch stretch(p.plan, shared.routing);
  typename S::Cursor ring{shared};
  const int warp = warp_index();
  if (warp == S::kPanelTiles) {
    if (elect_one()) stream_weights<S>(p, stretch, ring);
  } else if (warp == S::kPanelTiles + 1) {
    wait_for_previous_grid();
    let_next_grid_start();  // not before the places are written, since later kernels read them before they wait
    stream_inputs<S>(p, stretch, ring);
  } else {
    stretch.for_each_segment([&](const Segment& segment) {
      if (segment.group.rows <= 8) {
        multiply_segment<S, 1>(p, segment, warp, ring);
      } else {
        multiply_segment<S, 2>(p, segment, warp, ring);
      }
    });
  }
}

}  // namespace kiln::moe
