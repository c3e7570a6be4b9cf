// torch.ops.kiln_fused.latents: all that lies between attention's first projection and its second.
//
// A token has two blocks. One norms its query. In the other a warp norms, turns and caches its key, a second does so
// for the indexer's key, and the rest clear its selection.
#include <optional>

#include "call.h"

namespace kiln::fused {
namespace {

constexpr int kThreads = kQueryRank / 8;
constexpr int kKey = kLatent + kRope, kProjected = kQueryRank + kKey;

struct IndexKeys {
  const float *weight, *bias;  // null in a layer with no indexer
  float epsilon;
  const bf16* turns;
  const int64_t* slots;
  Rows<uint8_t> pages;
  Rows<int32_t> selection;
};

struct Latents {
  Rows<bf16> projected, queries, keys, pages;
  const bf16 *query_weight, *key_weight, *turns;
  const int64_t *positions, *slots;
  float epsilon;
  IndexKeys index;
};

__device__ void norm_query(const Latents& p, int token) {
  const int at = 8 * threadIdx.x;
  const auto weights = Packed<8>::at(p.query_weight + at);
  wait_for_previous_grid();
  const auto query = Packed<8>::at(p.projected[token] + at);
  const float factor = rsqrtf(block_sum<kThreads>(query.squares()) / kQueryRank + p.epsilon);
  query.scaled(factor, weights).store(p.queries[token] + at);
}

__device__ void cache_key(const Latents& p, int token, int lane) {
  const int low = 8 * lane, high = low + kLatent / 2, pair = kLatent + 2 * lane;
  const auto low_weights = Packed<8>::at(p.key_weight + low), high_weights = Packed<8>::at(p.key_weight + high);
  wait_for_previous_grid();
  const int64_t position = p.positions[token], slot = p.slots[token];
  const bf16* key = p.projected[token] + kQueryRank;
  const auto lows = Packed<8>::at(key + low), highs = Packed<8>::at(key + high);
  const auto turned = Turn::of(p.turns + position * kRope, lane)(Packed<2>::at(key + pair));
  const float factor = rsqrtf(warp_sum(lows.squares() + highs.squares()) / kLatent + p.epsilon);
  const auto store = [&](bf16* row) {
    lows.scaled(factor, low_weights).store(row + low);
    highs.scaled(factor, high_weights).store(row + high);
    turned.store(row + pair);
  };
  store(p.keys[token]);
  if (slot >= 0) store(p.pages[slot / kPageKeys] + slot % kPageKeys * kKey);
}

__device__ void cache_index_key(const Latents& p, int token, int lane) {
  const IndexKeys& index = p.index;
  float weights[4], biases[4], values[4];
  const auto at = [&](int i) { return i / 2 * kRope + 2 * lane + i % 2; };
#pragma unroll
  for (int i = 0; i < 4; ++i) weights[i] = index.weight[at(i)], biases[i] = index.bias[at(i)];
  wait_for_previous_grid();
  const int64_t position = p.positions[token], slot = index.slots[token], key_slot = p.slots[token];
#pragma unroll
  for (int i = 0; i < 4; ++i) values[i] = p.projected[token][kProjected + at(i)];
  const Turn turn = Turn::of(index.turns + position * kRope, lane);
  const float mean = warp_sum(values[0] + values[1] + values[2] + values[3]) / kIndexDim;
  float squares = 0;
#pragma unroll
  for (float& value : values) value -= mean, squares += value * value;
  const float factor = rsqrtf(warp_sum(squares) / kIndexDim + index.epsilon);
#pragma unroll
  for (int i = 0; i < 4; ++i) values[i] = values[i] * factor * weights[i] + biases[i];
  if (slot < 0 || key_slot < 0) return;
  uint8_t* page = index.pages[slot / kPageKeys];
  const float scale =
      store_quantized(page + slot % kPageKeys * kIndexDim, turn(values[0], values[1]), {values[2], values[3]});
  if (lane == 0) reinterpret_cast<float*>(page + kPageKeyBytes)[slot % kPageKeys] = scale;
}

__global__ void __launch_bounds__(kThreads) norm_and_cache(const __grid_constant__ Latents p) {
  let_next_grid_start();
  const int token = blockIdx.x, warp = warp_index(), lane = threadIdx.x % 32;
  if (blockIdx.y == 0) return norm_query(p, token);
  if (warp == 0) return cache_key(p, token, lane);
  if (!p.index.weight) return;
  if (warp == 1) return cache_index_key(p, token, lane);
  wait_for_previous_grid();
  for (int i = threadIdx.x - 64; i < kSelected / 4; i += kThreads - 64) {
    reinterpret_cast<int4*>(p.index.selection[token])[i] = {-1, -1, -1, -1};
  }
}

void latents(Tensor queries, Tensor keys, Tensor projected, Tensor positions, Tensor query_weight, Tensor key_weight,
             double epsilon, Tensor turns, Tensor slots, Tensor cache, std::optional<Tensor> index_weight,
             std::optional<Tensor> index_bias, double index_epsilon, std::optional<Tensor> index_turns,
             std::optional<Tensor> index_slots, std::optional<Tensor> index_cache, std::optional<Tensor> selection) {
  const Call call(projected, "projected");
  const int tokens = call.tokens, columns = kProjected + (index_weight ? kIndexDim + kIndexHeads : 0);
  Latents p{call.rows<bf16>(projected, "projected", {tokens, columns}),
            call.rows<bf16>(queries, "queries", {tokens, kQueryRank}),
            call.rows<bf16>(keys, "keys", {tokens, kKey}),
            call.rows<bf16>(cache, "cache", {kAny, kPageKeys, kKey}),
            call.whole<bf16>(query_weight, "query_weight", {kQueryRank}),
            call.whole<bf16>(key_weight, "key_weight", {kLatent}),
            call.whole<bf16>(turns, "turns", {kAny, kRope}),
            call.whole<int64_t>(positions, "positions", {tokens}, 8),
            call.whole<int64_t>(slots, "slots", {tokens}, 8),
            static_cast<float>(epsilon)};
  for (const auto* each : {&index_bias, &index_turns, &index_slots, &index_cache, &selection}) {
    STD_TORCH_CHECK(each->has_value() == index_weight.has_value(), "give all of the indexer's operands, or none");
  }
  if (index_weight) {
    p.index = {call.whole<float>(*index_weight, "index_weight", {kIndexDim}),
               call.whole<float>(*index_bias, "index_bias", {kIndexDim}),
               static_cast<float>(index_epsilon),
               call.whole<bf16>(*index_turns, "index_turns", {kAny, kRope}),
               call.whole<int64_t>(*index_slots, "index_slots", {tokens}, 8),
               call.rows<uint8_t>(*index_cache, "index_cache", {kAny, kPageKeys, kIndexDim + 4}),
               call.rows<int32_t>(*selection, "selection", {tokens, kSelected})};
  }
  call.launch(norm_and_cache, {dim3(tokens, 2), kThreads}, p);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(kiln_fused, library) {
  library.def(
      "latents(Tensor! queries, Tensor! keys, Tensor projected, Tensor positions, Tensor query_weight,"
      " Tensor key_weight, float epsilon, Tensor turns, Tensor slots, Tensor! cache, Tensor? index_weight,"
      " Tensor? index_bias, float index_epsilon, Tensor? index_turns, Tensor? index_slots, Tensor(a!)? index_cache,"
      " Tensor(b!)? selection) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(kiln_fused, CompositeExplicitAutograd, library) {
  library.impl("latents", TORCH_BOX(&latents));
}

}  // namespace kiln::fused
