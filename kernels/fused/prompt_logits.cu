// torch.ops.kiln_fused.prompt_logits: the logits of index_logits.cu for a prompt, whose keys have been gathered.
//
// Arithmetic is the cost here. A warpgroup multiplies 64 keys by the heads of four tokens, in an order that gives each
// lane all the heads of one token, so no sum crosses lanes. Three warpgroups make a team that shares the keys, and
// while one adds up its products the others have the tensor cores. One warp has the copy engine stream the keys.
#include "box_map.h"
#include "call.h"
#include "stretches.cuh"
#include "wgmma_fp8.cuh"

namespace kiln::fused {
namespace {

constexpr int kGroups = 3, kTeam = 4 * kGroups, kThreads = 128 * (kGroups + 1);
constexpr int kStages = 4, kStepKeys = 256, kTileKeys = 64;
constexpr int kMaxTeams = (kMaxPromptTokens / (32 * kTeam) + 1) * 32;

struct Logits {
  const __nv_fp8_e4m3* queries;
  const float* weights;
  const int32_t *starts, *lengths;  // of each token's keys
  Rows<float> logits;
  int tokens, teams, longest;
};

struct Shared {
  uint8_t keys[kStages][kStepKeys * kIndexDim];
  uint8_t queries[kGroups][4 * kIndexHeads * kIndexDim];
  float scales[kStages][kStepKeys];
  uint64_t full[kStages], empty[kStages];
  int first_steps[kMaxTeams], ends[kMaxTeams];  // among the keys, and on the line
};

// A team takes every step of keys that one of its tokens chooses from.
__device__ void lay_out(const Logits& p, Shared& shared) {
  for (int team = threadIdx.x; team < p.teams; team += kThreads) {
    int first = INT_MAX, end = 0;
#pragma unroll
    for (int i = 0; i < kTeam; ++i) {
      const int token = min(team * kTeam + i, p.tokens - 1), start = p.starts[token], length = min(p.lengths[token], p.longest);
      if (length > kSelected) first = min(first, start / kStepKeys), end = max(end, (start + length - 1) / kStepKeys + 1);
    }
    shared.first_steps[team] = first, shared.ends[team] = max(end - first, 0);
  }
  __syncthreads();
  if (warp_index() == 0) {
    for (int first = 0, team = threadIdx.x, before = 0; first < p.teams; first += 32, team += 32) {
      const int end = shared.ends[team] = before + warp_running_sum(team < p.teams ? shared.ends[team] : 0);
      before = __shfl_sync(kAllLanes, end, 31);
    }
  }
  __syncthreads();
}

// The shuffle tells ptxas that the whole warp takes the same steps.
template <class Begin, class Step>
__device__ __forceinline__ void for_each_step(const Logits& p, const Shared& shared, Begin begin, Step step) {
  int stage = 0, lap = 0;
  for_each_segment(shared.ends, p.teams, [&](const Segment& segment) {
    begin(segment.item);
    int key = __shfl_sync(kAllLanes, shared.first_steps[segment.item] + segment.first, 0) * kStepKeys;
#pragma unroll 1
    for (int left = __shfl_sync(kAllLanes, segment.count, 0); left > 0; --left, key += kStepKeys) {
      step(key, stage, lap);
      if (++stage == kStages) stage = 0, lap ^= 1;
    }
  });
}

__device__ void stream(const Logits& p, Shared& shared, const CUtensorMap& keys, const CUtensorMap& scales) {
  for_each_step(p, shared, [](int) {}, [&](int key, int stage, int lap) {
    barrier_wait(shared_address(&shared.empty[stage]), lap ^ 1);
    if (elect_one()) {
      const uint32_t full = shared_address(&shared.full[stage]);
      barrier_arrive_expecting(full, sizeof(shared.keys[0]) + sizeof(shared.scales[0]));
      load_box(shared_address(shared.keys[stage]), keys, 0, key, 0, full, kEvictNormal);
      load_box(shared_address(shared.scales[stage]), scales, key, 0, 0, full, kEvictNormal);
    }
  });
}

// Row 8 j + 2 t + i of the operand is head 2 j + i of token t.
__device__ __forceinline__ void load_queries(const Logits& p, uint8_t* operand, int first_token, int group) {
  asm volatile("bar.sync %0, 128;" ::"r"(1 + group) : "memory");  // the other warps have done with the last
  const int chunk = threadIdx.x % 8;
#pragma unroll
  for (int i = 0, row = threadIdx.x % 128 / 8; i < 8; ++i, row += 16) {
    const int token = min(first_token + row / 2 % 4, p.tokens - 1), head = row / 8 * 2 + row % 2;
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(operand + row * kIndexDim + (chunk ^ row % 8) * 16)),
                 "l"(p.queries + (token * kIndexHeads + head) * kIndexDim + chunk * 16)
                 : "memory");
  }
  wait_for_chunks();
  asm volatile("fence.proxy.async.shared::cta; bar.sync %0, 128;" ::"r"(1 + group) : "memory");
}

// Lane l has token l % 4, and two keys of a tile that lie eight apart.
__device__ void score(const Logits& p, Shared& shared, int warp) {
  const int lane = threadIdx.x % 32, group = warp / 4, own_key = warp % 4 * 16 + lane / 4;
  const uint64_t queries = swizzled_operand(shared_address(shared.queries[group]));
  float2 weights[kIndexHeads / 2];
  float* logits;
  int start;
  uint32_t length;
  const auto begin = [&](int team) {
    const int first = team * kTeam + 4 * group, token = min(first + lane % 4, p.tokens - 1);
#pragma unroll
    for (int j = 0; j < kIndexHeads / 2; ++j) weights[j] = reinterpret_cast<const float2*>(p.weights + token * kIndexHeads)[j];
    logits = p.logits[token], start = p.starts[token];
    length = first + lane % 4 < p.tokens ? max(min(p.lengths[token], p.longest), 0) : 0;
    load_queries(p, shared.queries[group], first, group);
  };
  for_each_step(p, shared, begin, [&](int key, int stage, int lap) {
    const int place = key + own_key - start;
    barrier_wait(shared_address(&shared.full[stage]), lap);
#pragma unroll
    for (int tile = 0; tile < kStepKeys; tile += kTileKeys) {
      const uint64_t keys = swizzled_operand(shared_address(shared.keys[stage])) + tile * kIndexDim / 16;
      float products[2 * kIndexHeads];
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kIndexDim / 32; ++i) wgmma_fp8(products, keys + 2 * i, queries + 2 * i, i > 0);
      wgmma_commit();
      const float scales[] = {shared.scales[stage][tile + own_key], shared.scales[stage][tile + own_key + 8]};
      wgmma_wait<0>();
      pin_registers(products);
      if (tile + kTileKeys == kStepKeys) barrier_arrive(shared_address(&shared.empty[stage]));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float even = 0, odd = 0;
#pragma unroll
        for (int j = 0; j < kIndexHeads / 2; ++j) {
          even = fmaf(weights[j].x, fmaxf(products[4 * j + 2 * i], 0), even);
          odd = fmaf(weights[j].y, fmaxf(products[4 * j + 2 * i + 1], 0), odd);
        }
        store_if(static_cast<uint32_t>(place + tile + 8 * i) < length, logits + place + tile + 8 * i, (even + odd) * scales[i]);
      }
    }
  });
}

__global__ void __launch_bounds__(kThreads, 1) score_prompt(const __grid_constant__ CUtensorMap keys,
                                                            const __grid_constant__ CUtensorMap scales,
                                                            const __grid_constant__ Logits p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x < kStages) {
    barrier_init(shared_address(&shared.full[threadIdx.x]), 1);
    barrier_init(shared_address(&shared.empty[threadIdx.x]), 128 * kGroups);
    fence_barrier_init();
  }
  wait_for_previous_grid();
  lay_out(p, shared);
  const int warp = warp_index();
  if (warp < 4 * kGroups) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 160;");
    score(p, shared, warp);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    if (warp == 4 * kGroups) stream(p, shared, keys, scales);
  }
}

void prompt_logits(Tensor logits, Tensor queries, Tensor weights, Tensor keys, Tensor scales, Tensor starts,
                   Tensor lengths) {
  const Call call(queries, "queries", kMaxPromptTokens);
  const int tokens = call.tokens;
  Logits p{call.whole<__nv_fp8_e4m3>(queries, "queries", {tokens, kIndexHeads, kIndexDim}),
           call.whole<float>(weights, "weights", {tokens, kIndexHeads}),
           call.whole<int32_t>(starts, "starts", {tokens}, 4),
           call.whole<int32_t>(lengths, "lengths", {tokens}, 4),
           call.rows<float>(logits, "logits", {tokens, kAny}),
           tokens,
           (tokens + kTeam - 1) / kTeam};
  p.longest = logits.size(1);
  auto* first_key = call.whole<__nv_fp8_e4m3>(keys, "keys", {kAny, kIndexDim});
  auto* first_scale = call.whole<float>(scales, "scales", {keys.size(0)});
  const cuuint64_t count = keys.size(0), bytes = count * kIndexDim;
  call.launch(score_prompt, {dim3(multiprocessors(call.device)), kThreads, sizeof(Shared)},
              box_map(first_key, {kIndexDim, count, 1}, {kIndexDim, bytes}, {kIndexDim, kStepKeys, 1}),
              box_map(first_scale, {count, 1, 1}, {bytes, bytes}, {kStepKeys, 1, 1}), p);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(kiln_fused, library) {
  library.def(
      "prompt_logits(Tensor! logits, Tensor queries, Tensor weights, Tensor keys, Tensor scales, Tensor starts,"
      " Tensor lengths) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(kiln_fused, CompositeExplicitAutograd, library) {
  library.impl("prompt_logits", TORCH_BOX(&prompt_logits));
}

}  // namespace kiln::fused
