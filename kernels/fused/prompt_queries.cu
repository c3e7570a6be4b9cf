// torch.ops.kiln_fused.prompt_queries: RoPE for a prompt's queries, and its indexer's queries in FP8.
//
// A block takes a token, and a warp every fourth head. The arithmetic is that of queries.cu.
#include <optional>

#include "call.h"

namespace kiln::fused {
namespace {

constexpr int kWarps = 4, kHead = kNope + kRope;

struct Queries {
  Rows<bf16> projected;
  const bf16* turns;
  const int64_t* positions;
  bf16* turned;
  int heads;

  Rows<bf16> index_heads, index_weights;  // null in a layer with no indexer
  const bf16* index_turns;
  float index_scale;
  uint8_t* quantized;
  float* scaled_weights;
};

__device__ void quantize(const Queries& p, int token, Turn turn, int warp, int lane) {
  constexpr int kEach = kIndexHeads / kWarps;
  Packed<2> fronts[kEach], backs[kEach];
  float weights[kEach];
#pragma unroll
  for (int i = 0, head = warp; i < kEach; ++i, head += kWarps) {
    const bf16* query = p.index_heads[token] + head * kIndexDim + 2 * lane;
    fronts[i] = Packed<2>::at(query), backs[i] = Packed<2>::at(query + kRope), weights[i] = p.index_weights[token][head];
  }
#pragma unroll
  for (int i = 0, row = token * kIndexHeads + warp; i < kEach; ++i, row += kWarps) {
    const float scale =
        store_quantized(p.quantized + row * kIndexDim, turn(fronts[i][0], fronts[i][1]), {backs[i][0], backs[i][1]});
    if (lane == 0) p.scaled_weights[row] = weights[i] * scale * p.index_scale;
  }
}

__global__ void __launch_bounds__(32 * kWarps) turn_prompt(const __grid_constant__ Queries p) {
  const int token = blockIdx.x, warp = warp_index(), lane = threadIdx.x % 32;
  wait_for_previous_grid();
  const int64_t angles = p.positions[token] * kRope;
  const Turn turn = Turn::of(p.turns + angles, lane);
  const bf16* __restrict__ ropes = p.projected[token] + kNope + 2 * lane;
  bf16* __restrict__ turned = p.turned + int64_t{token} * p.heads * kRope + 2 * lane;
#pragma unroll 4
  for (int head = warp; head < p.heads; head += kWarps) turn(Packed<2>::at(ropes + head * kHead)).store(turned + head * kRope);
  if (p.quantized) quantize(p, token, Turn::of(p.index_turns + angles, lane), warp, lane);
}

void prompt_queries(Tensor turned, Tensor heads, Tensor positions, Tensor turns, std::optional<Tensor> index_queries,
                    std::optional<Tensor> scaled_weights, std::optional<Tensor> index_heads,
                    std::optional<Tensor> index_weights, std::optional<Tensor> index_turns, double index_scale) {
  const Call call(heads, "heads", kMaxPromptTokens);
  const int tokens = call.tokens;
  Queries p{call.rows<bf16>(heads, "heads", {tokens, kAny, kHead}), call.whole<bf16>(turns, "turns", {kAny, kRope}),
            call.whole<int64_t>(positions, "positions", {tokens}, 8),
            call.whole<bf16>(turned, "turned", {tokens, heads.size(1), kRope}), static_cast<int>(heads.size(1))};
  for (const auto* each : {&index_queries, &scaled_weights, &index_weights, &index_turns}) {
    STD_TORCH_CHECK(each->has_value() == index_heads.has_value(), "give all of the indexer's operands, or none");
  }
  if (index_heads) {
    p.index_heads = call.rows<bf16>(*index_heads, "index_heads", {tokens, kIndexHeads, kIndexDim});
    p.index_weights = call.rows<bf16>(*index_weights, "index_weights", {tokens, kIndexHeads}, 2);
    p.index_turns = call.whole<bf16>(*index_turns, "index_turns", {kAny, kRope}), p.index_scale = index_scale;
    p.quantized = reinterpret_cast<uint8_t*>(
        call.whole<__nv_fp8_e4m3>(*index_queries, "index_queries", {tokens, kIndexHeads, kIndexDim}));
    p.scaled_weights = call.whole<float>(*scaled_weights, "scaled_weights", {tokens, kIndexHeads});
  }
  call.launch(turn_prompt, {dim3(tokens), 32 * kWarps}, p);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(kiln_fused, library) {
  library.def(
      "prompt_queries(Tensor! turned, Tensor heads, Tensor positions, Tensor turns, Tensor(a!)? index_queries,"
      " Tensor(b!)? scaled_weights, Tensor? index_heads, Tensor? index_weights, Tensor? index_turns, float index_scale)"
      " -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(kiln_fused, CompositeExplicitAutograd, library) {
  library.impl("prompt_queries", TORCH_BOX(&prompt_queries));
}

}  // namespace kiln::fused
