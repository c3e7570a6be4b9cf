// torch.ops.kiln_fused.queries: all that lies between the queries' projection and attention.
//
// The grid is (8, heads). Four warps of a block multiply a head by 64 columns of its key weight, which they read into
// registers while the projection still runs. Four more turn its RoPE part, and the rest quantize the indexer's queries.
#include <optional>

#include "call.h"

namespace kiln::fused {
namespace {

constexpr int kHead = kNope + kRope, kSlices = kLatent / 64, kHeads = 16;
constexpr int kRowChunks = kNope / 8, kPitch = kRowChunks + 4;  // in 16 bytes; two rows then share no bank

struct IndexQueries {
  Rows<bf16> weights;  // null in a layer with no indexer
  const bf16* turns;
  float scale;
  uint8_t* quantized;
  float* scaled_weights;
};

struct Queries {
  Rows<bf16> projected, key_weight;
  const bf16* turns;
  const int64_t* positions;
  bf16 *absorbed, *turned;
  int tokens;
  IndexQueries index;
};

// Lane l holds two neighbouring columns, and inputs 8 (l % 4) to 8 (l % 4) + 7 of every 32.
__device__ void absorb(const Queries& p, int head, int warp, int lane) {
  extern __shared__ uint4 inputs[];
  const int column = 64 * blockIdx.x + 16 * warp + lane / 4 * 2;
  uint32_t weights[kNope / 16][4];
#pragma unroll
  for (int i = 0; i < kNope / 8; ++i) {
    const bf16* row = p.key_weight[head] + (i / 4 * 32 + lane % 4 * 8 + i % 4 * 2) * kLatent + column;
    const uint32_t first = __ldcs(reinterpret_cast<const uint32_t*>(row));
    const uint32_t second = __ldcs(reinterpret_cast<const uint32_t*>(row + kLatent));
    weights[i / 2][i % 2 * 2] = __byte_perm(first, second, 0x5410);
    weights[i / 2][i % 2 * 2 + 1] = __byte_perm(first, second, 0x7632);
  }
#pragma unroll
  for (auto& operand : weights) asm volatile("" : "+r"(operand[0]), "+r"(operand[1]), "+r"(operand[2]), "+r"(operand[3]));
  wait_for_previous_grid();
  for (int i = threadIdx.x; i < p.tokens * kRowChunks; i += 128) {
    const int token = i / kRowChunks, chunk = i % kRowChunks;
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(inputs + token * kPitch + chunk)),
                 "l"(p.projected[token] + head * kHead + 8 * chunk)
                 : "memory");
  }
  wait_for_chunks();
  asm volatile("bar.sync 1, 128;" ::: "memory");

  constexpr int kOctets = 3;  // at once, to hide the tensor cores' delay
#pragma unroll 1
  for (int first = 0; first < p.tokens; first += 8 * kOctets) {
    float sums[kOctets][4] = {};
#pragma unroll
    for (int step = 0; step < kNope / 32; ++step) {
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        const uint4 input = inputs[min(first + 8 * octet + lane / 4, p.tokens - 1) * kPitch + 4 * step + lane % 4];
        multiply_add(sums[octet], weights[2 * step], input.x, input.y);
        multiply_add(sums[octet], weights[2 * step + 1], input.z, input.w);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kOctets; ++i) {
      const int token = first + i / 2 * 8 + lane % 4 * 2 + i % 2;
      const Packed<2> pair{{sums[i / 2][i % 2], sums[i / 2][2 + i % 2]}};
      if (token < p.tokens) pair.store(p.absorbed + (token * kHeads + head) * kLatent + column);
    }
  }
}

// This warp's tokens are the same in both.
constexpr int kWarpTokens = kMaxTokens / (4 * kSlices);
__device__ __forceinline__ int token_of(int warp, int i) { return (4 * i + warp) * kSlices + blockIdx.x; }

__device__ void turn(const Queries& p, int head, int warp, int lane) {
  wait_for_previous_grid();
  // Never sooner: attention may assume that all before this kernel have finished.
  let_next_grid_start();
  Packed<2> pairs[kWarpTokens];
#pragma unroll
  for (int i = 0; i < kWarpTokens; ++i) {
    const int token = min(token_of(warp, i), p.tokens - 1);
    const auto pair = Packed<2>::at(p.projected[token] + head * kHead + kNope + 2 * lane);
    pairs[i] = Turn::of(p.turns + p.positions[token] * kRope, lane)(pair);
  }
#pragma unroll
  for (int i = 0; i < kWarpTokens; ++i) {
    const int token = token_of(warp, i);
    if (token < p.tokens) pairs[i].store(p.turned + (token * kHeads + head) * kRope + 2 * lane);
  }
}

__device__ void quantize(const Queries& p, int first_head, int warp, int lane) {
  constexpr int kEach = kIndexHeads / kHeads;
  const IndexQueries& index = p.index;
  float2 fronts[kWarpTokens * kEach];
  Packed<2> backs[kWarpTokens * kEach];
  float weights[kWarpTokens * kEach];
  wait_for_previous_grid();
#pragma unroll
  for (int i = 0; i < kWarpTokens * kEach; ++i) {
    const int token = min(token_of(warp, i / kEach), p.tokens - 1), head = kEach * first_head + i % kEach;
    const bf16* query = p.projected[token] + kHeads * kHead + head * kIndexDim + 2 * lane;
    const auto front = Packed<2>::at(query);
    backs[i] = Packed<2>::at(query + kRope), weights[i] = index.weights[token][head];
    fronts[i] = Turn::of(index.turns + p.positions[token] * kRope, lane)(front[0], front[1]);
  }
#pragma unroll
  for (int i = 0; i < kWarpTokens * kEach; ++i) {
    const int token = token_of(warp, i / kEach), row = token * kIndexHeads + kEach * first_head + i % kEach;
    if (token >= p.tokens) break;
    const float scale = store_quantized(index.quantized + row * kIndexDim, fronts[i], {backs[i][0], backs[i][1]});
    if (lane == 0) index.scaled_weights[row] = weights[i] * scale * index.scale;
  }
}

__global__ void __maxnreg__(96) absorb_and_turn(const __grid_constant__ Queries p) {
  const int warp = warp_index(), lane = threadIdx.x % 32;
  if (warp < 4) absorb(p, blockIdx.y, warp, lane);
  else if (warp < 8) turn(p, blockIdx.y, warp - 4, lane);
  else quantize(p, blockIdx.y, warp - 8, lane);
}

void queries(Tensor absorbed, Tensor turned, Tensor projected, Tensor positions, Tensor key_weight, Tensor turns,
             std::optional<Tensor> index_queries, std::optional<Tensor> scaled_weights,
             std::optional<Tensor> index_weights, std::optional<Tensor> index_turns, double index_scale) {
  const Call call(projected, "projected");
  const int tokens = call.tokens, columns = kHeads * kHead + (index_weights ? kIndexHeads * kIndexDim : 0);
  Queries p{call.rows<bf16>(projected, "projected", {tokens, columns}),
            call.rows<bf16>(key_weight, "key_weight", {kHeads, kNope, kLatent}),
            call.whole<bf16>(turns, "turns", {kAny, kRope}),
            call.whole<int64_t>(positions, "positions", {tokens}, 8),
            call.whole<bf16>(absorbed, "absorbed", {tokens, kHeads, kLatent}),
            call.whole<bf16>(turned, "turned", {tokens, kHeads, kRope}),
            tokens};
  for (const auto* each : {&index_queries, &scaled_weights, &index_turns}) {
    STD_TORCH_CHECK(each->has_value() == index_weights.has_value(), "give all of the indexer's operands, or none");
  }
  if (index_weights) {
    auto* quantized = call.whole<__nv_fp8_e4m3>(*index_queries, "index_queries", {tokens, kIndexHeads, kIndexDim});
    p.index = {call.rows<bf16>(*index_weights, "index_weights", {tokens, kIndexHeads}),
               call.whole<bf16>(*index_turns, "index_turns", {kAny, kRope}), static_cast<float>(index_scale),
               reinterpret_cast<uint8_t*>(quantized),
               call.whole<float>(*scaled_weights, "scaled_weights", {tokens, kIndexHeads})};
  }
  call.launch(absorb_and_turn, {dim3(kSlices, kHeads), index_weights ? 384 : 256, tokens * kPitch * 16}, p);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(kiln_fused, library) {
  library.def(
      "queries(Tensor! absorbed, Tensor! turned, Tensor projected, Tensor positions, Tensor key_weight, Tensor turns,"
      " Tensor(a!)? index_queries, Tensor(b!)? scaled_weights, Tensor? index_weights, Tensor? index_turns,"
      " float index_scale) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(kiln_fused, CompositeExplicitAutograd, library) {
  library.impl("queries", TORCH_BOX(&queries));
}

}  // namespace kiln::fused
