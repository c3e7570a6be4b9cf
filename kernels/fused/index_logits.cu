// torch.ops.kiln_fused.index_logits: logits[token, key] = scale[key] * sum over heads of weight * relu(query . key).
//
// Reading the keys is the cost, so a block multiplies a page by all of a request's tokens at once. The pages of all
// requests are laid end to end and cut into one stretch for each multiprocessor. One warp has the copy engine
// stream them into a ring, and three warpgroups take them in turn.
#include <algorithm>

#include "box_map.h"
#include "call.h"
#include "stretches.cuh"
#include "wgmma_fp8.cuh"

namespace kiln::fused {
namespace {

// A deeper ring measures slower.
constexpr int kGroups = 3, kStages = 3 * kGroups, kThreads = 128 * kGroups + 32;
constexpr int kMaxSpan = 4;  // a request's tokens

struct Logits {
  Rows<uint8_t> pages;
  Rows<int32_t> page_table;
  const int32_t* lengths;  // [requests, span]
  const float* weights;
  Rows<float> logits;
  int requests, longest;
};

struct Shared {
  uint8_t keys[kStages][kPageKeyBytes];
  uint8_t queries[2][kMaxSpan * kIndexHeads * kIndexDim];
  float scales[kStages][kPageKeys];
  uint64_t full[kStages], empty[kStages], queries_full[2], queries_empty[2];
  int ends[kMaxTokens];  // of each request's pages, on the line
};

// By one warp. A request that is too short to choose from has no pages.
template <int Span>
__device__ void lay_out(const Logits& p, Shared& shared, int lane) {
  int counts[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    int length = 0;
#pragma unroll
    for (int token = 0; token < Span; ++token) {
      if (2 * lane + i < p.requests) length = max(length, p.lengths[(2 * lane + i) * Span + token]);
    }
    length = min(length, p.longest);
    counts[i] = length > kSelected ? (length + kPageKeys - 1) / kPageKeys : 0;
  }
  const int end = warp_running_sum(counts[0] + counts[1]);
  shared.ends[2 * lane] = end - counts[1], shared.ends[2 * lane + 1] = end;
}

template <int Span>
__device__ void stream(const Logits& p, Shared& shared, const CUtensorMap& keys, const CUtensorMap& queries) {
  const int lane = threadIdx.x % 32;
  int stage = 0, lap = 0;
  for_each_segment(shared.ends, kMaxTokens, [&](const Segment& segment) {
    const int32_t* table = p.page_table[segment.item] + segment.first;
    int next = table[min(lane, segment.count - 1)];
    const int slot = segment.number % 2;
    barrier_wait(shared_address(&shared.queries_empty[slot]), segment.number / 2 % 2 ^ 1);
    if (elect_one()) {
      const uint32_t full = shared_address(&shared.queries_full[slot]);
      barrier_arrive_expecting(full, Span * kIndexHeads * kIndexDim);
      load_box(shared_address(shared.queries[slot]), queries, 0, 0, segment.item, full, kEvictNormal);
    }
#pragma unroll 1
    for (int first = 0; first < segment.count; first += 32) {
      const int own = next;
      next = table[min(first + 32 + lane, segment.count - 1)];
#pragma unroll 1
      for (int i = 0; i < min(32, segment.count - first); ++i) {
        const int page = __shfl_sync(kAllLanes, own, i);
        barrier_wait(shared_address(&shared.empty[stage]), lap ^ 1);
        if (elect_one()) {
          const uint32_t full = shared_address(&shared.full[stage]);
          barrier_arrive_expecting(full, kPageKeyBytes + sizeof(shared.scales[0]));
          load_box(shared_address(shared.keys[stage]), keys, 0, 0, page, full, kEvictFirst);
          asm volatile(
              "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], 256, [%2], %3;"
              ::"r"(shared_address(shared.scales[stage])), "l"(p.pages[page] + kPageKeyBytes), "r"(full), "l"(kEvictFirst)
              : "memory");
        }
        if (++stage == kStages) stage = 0, lap ^= 1;
      }
    }
  });
}

// A lane's products are those of two keys with eight heads of each token.
template <int Span>
__device__ void score(const Logits& p, Shared& shared, int warp) {
  const int lane = threadIdx.x % 32, group = warp / 4;
  const bool odd = lane & 1;
  const int key = warp % 4 * 16 + lane / 4 + 8 * odd;  // whose sums this lane ends up with
  int turn = group, stage = group, lap = 0;
  for_each_segment(shared.ends, kMaxTokens, [&](const Segment& segment) {
    float2 weights[4 * Span];
#pragma unroll
    for (int j = 0; j < 4 * Span; ++j) {
      weights[j] = reinterpret_cast<const float2*>(p.weights + segment.item * Span * kIndexHeads)[4 * j + lane % 4];
    }
    const int slot = segment.number % 2;
    const uint64_t queries = swizzled_operand(shared_address(shared.queries[slot]));
    barrier_wait(shared_address(&shared.queries_full[slot]), segment.number / 2 % 2);
#pragma unroll 1
    for (; turn < segment.first_turn + segment.count; turn += kGroups) {
      const uint64_t keys = swizzled_operand(shared_address(shared.keys[stage]));
      barrier_wait(shared_address(&shared.full[stage]), lap);
      float products[16 * Span];
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < kIndexDim / 32; ++i) wgmma_fp8(products, keys + 2 * i, queries + 2 * i, i > 0);
      wgmma_commit();
      const float scale = shared.scales[stage][key];
      wgmma_wait<0>();
      pin_registers(products);

      float* logits = p.logits[segment.item * Span] + (segment.first + turn - segment.first_turn) * kPageKeys;
#pragma unroll
      for (int token = 0; token < Span; ++token) {
        float upper = 0, lower = 0;
#pragma unroll
        for (int j = 4 * token; j < 4 * token + 4; ++j) {
          upper = fmaf(weights[j].y, fmaxf(products[4 * j + 1], 0), fmaf(weights[j].x, fmaxf(products[4 * j], 0), upper));
          lower =
              fmaf(weights[j].y, fmaxf(products[4 * j + 3], 0), fmaf(weights[j].x, fmaxf(products[4 * j + 2], 0), lower));
        }
        float sum = (odd ? lower : upper) + __shfl_xor_sync(kAllLanes, odd ? upper : lower, 1);
        sum += __shfl_xor_sync(kAllLanes, sum, 2);
        store_if(lane / 2 % 2 == token % 2, logits + token * p.logits.stride + key, sum * scale);
      }
      barrier_arrive(shared_address(&shared.empty[stage]));  // by every lane, since each has read a scale
      if ((stage += kGroups) >= kStages) stage = group, lap ^= 1;
    }
    __syncwarp();
    if (lane == 0) barrier_arrive(shared_address(&shared.queries_empty[slot]));
  });
}

template <int Span>
__global__ void __launch_bounds__(kThreads, 1) score_keys(const __grid_constant__ CUtensorMap keys,
                                                          const __grid_constant__ CUtensorMap queries,
                                                          const __grid_constant__ Logits p) {
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = warp_index();
  if (threadIdx.x < kStages) {
    barrier_init(shared_address(&shared.full[threadIdx.x]), 1);
    barrier_init(shared_address(&shared.empty[threadIdx.x]), 128);
    if (threadIdx.x < 2) {
      barrier_init(shared_address(&shared.queries_full[threadIdx.x]), 1);
      barrier_init(shared_address(&shared.queries_empty[threadIdx.x]), 4 * kGroups);
      prefetch_tensor_map(threadIdx.x ? keys : queries);
    }
    fence_barrier_init();
  }
  wait_for_previous_grid();
  let_next_grid_start();
  if (warp == 0) lay_out<Span>(p, shared, threadIdx.x);
  __syncthreads();
  if (warp == 4 * kGroups) stream<Span>(p, shared, keys, queries);
  else score<Span>(p, shared, warp);
}

// Tiles of FP8 vectors, each of which is one copy.
CUtensorMap tile_map(void* first, cuuint32_t vectors, cuuint64_t tiles, cuuint64_t tile_stride) {
  return box_map(static_cast<uint8_t*>(first), {kIndexDim, vectors, tiles}, {kIndexDim, tile_stride}, {kIndexDim, vectors, 1});
}

void index_logits(Tensor logits, Tensor queries, Tensor weights, Tensor cache, Tensor page_table, Tensor lengths) {
  const Call call(queries, "queries");
  const int32_t* each_length = call.whole<int32_t>(lengths, "lengths", {kAny, kAny}, 4);
  const int tokens = call.tokens, requests = lengths.size(0), span = lengths.size(1);
  STD_TORCH_CHECK(span == 1 || span == 2 || span == kMaxSpan, "a request must have 1, 2 or 4 tokens, not ", span);
  auto* quantized = call.whole<__nv_fp8_e4m3>(queries, "queries", {requests * span, kIndexHeads, kIndexDim});
  Logits p{call.rows<uint8_t>(cache, "cache", {kAny, kPageKeys, kIndexDim + 4}),
           call.rows<int32_t>(page_table, "page_table", {requests, kAny}, 4),
           each_length,
           call.whole<float>(weights, "weights", {tokens, kIndexHeads}),
           call.rows<float>(logits, "logits", {tokens, kAny}),
           requests};
  STD_TORCH_CHECK(logits.size(1) % kPageKeys == 0, "a row of logits must hold whole pages of ", kPageKeys, " keys");
  p.longest = std::min(logits.size(1), page_table.size(1) * kPageKeys);
  call.launch(span == 1 ? score_keys<1> : span == 2 ? score_keys<2> : score_keys<kMaxSpan>,
              {dim3(multiprocessors(call.device)), kThreads, sizeof(Shared)},
              tile_map(p.pages.first, kPageKeys, cache.size(0), p.pages.stride),
              tile_map(quantized, span * kIndexHeads, requests, span * kIndexHeads * kIndexDim), p);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(kiln_fused, library) {
  library.def(
      "index_logits(Tensor! logits, Tensor queries, Tensor weights, Tensor cache, Tensor page_table, Tensor lengths)"
      " -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(kiln_fused, CompositeExplicitAutograd, library) {
  library.impl("index_logits", TORCH_BOX(&index_logits));
}

}  // namespace kiln::fused
