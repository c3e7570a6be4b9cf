// torch.ops.kiln_fused.route: all that lies between the router's product and the experts. A block takes a token.
//
// Its row holds the shared expert's gate and up, and then the router's logits. One warp picks the experts, and the
// others take SwiGLU.
#include <optional>

#include "call.h"

namespace kiln::fused {
namespace {

constexpr int kMaxExperts = 256, kTopK = 8, kWidth = 512, kThreads = 32 + kWidth / 4;

struct Route {
  Rows<float> projected;
  const float* bias;
  const bool* padding;  // or null
  int experts;
  float scale;
  int32_t* ids;
  float* weights;
  bf16* activations;
};

__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1.0f, 1.0f + expf(-x)); }

// The best by score and bias, and of equals the first. Their weights are their scores, brought to a sum of `scale`.
__device__ void pick(const Route& p, int token, int lane) {
  constexpr int kEach = kMaxExperts / 32;
  __shared__ float scores[kMaxExperts];
  float biases[kEach], logits[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) biases[i] = p.bias[min(32 * i + lane, p.experts - 1)];
  wait_for_previous_grid();
#pragma unroll
  for (int i = 0; i < kEach; ++i) logits[i] = p.projected[token][2 * kWidth + min(32 * i + lane, p.experts - 1)];
  const bool padded = p.padding && p.padding[token];
  uint32_t keys[kEach];  // zero once taken
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const float score = scores[32 * i + lane] = sigmoid(logits[i]);
    keys[i] = 32 * i + lane < p.experts ? max(ordered(score + biases[i]), 1u) : 0;
  }
  __syncwarp();
  uint32_t own = 0;
  float sum = 0;
#pragma unroll
  for (int k = 0; k < kTopK; ++k) {
    uint32_t best = 0, expert = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) best = max(best, keys[i]);
#pragma unroll
    for (int i = kEach - 1; i >= 0; --i) expert = keys[i] == best ? 32 * i + lane : expert;
    expert = __reduce_min_sync(kAllLanes, __reduce_max_sync(kAllLanes, best) == best ? expert : kMaxExperts);
#pragma unroll
    for (int i = 0; i < kEach; ++i) keys[i] = expert == 32 * i + lane ? 0 : keys[i];
    own = lane == k ? expert : own;
    sum += scores[expert];
  }
  if (lane >= kTopK) return;
  p.ids[token * kTopK + lane] = padded ? -1 : static_cast<int>(own);
  p.weights[token * kTopK + lane] = padded ? 0.0f : scores[own] / (sum + 1e-20f) * p.scale;
}

__global__ void __launch_bounds__(kThreads) pick_and_activate(const __grid_constant__ Route p) {
  let_next_grid_start();
  const int token = blockIdx.x;
  if (warp_index() == 0) return pick(p, token, threadIdx.x);
  const int at = 4 * (threadIdx.x - 32);
  wait_for_previous_grid();
  const float4 gate = *reinterpret_cast<const float4*>(p.projected[token] + at);
  const float4 up = *reinterpret_cast<const float4*>(p.projected[token] + kWidth + at);
  const auto swiglu = [](float g, float u) { return g * sigmoid(g) * u; };
  Packed<4>{{swiglu(gate.x, up.x), swiglu(gate.y, up.y), swiglu(gate.z, up.z), swiglu(gate.w, up.w)}}.store(
      p.activations + token * kWidth + at);
}

void route(Tensor ids, Tensor weights, Tensor activations, Tensor projected, Tensor bias, std::optional<Tensor> padding,
           double scale) {
  const Call call(projected, "projected");
  const float* biases = call.whole<float>(bias, "bias", {kAny}, 4);
  const int64_t tokens = call.tokens, experts = bias.size(0);
  STD_TORCH_CHECK(kTopK <= experts && experts <= kMaxExperts, "there must be ", kTopK, " to ", kMaxExperts,
                  " experts, not ", experts);
  const Route p{call.rows<float>(projected, "projected", {tokens, 2 * kWidth + experts}),
                biases,
                padding ? call.whole<bool>(*padding, "padding", {tokens}, 1) : nullptr,
                static_cast<int>(experts),
                static_cast<float>(scale),
                call.whole<int32_t>(ids, "ids", {tokens, kTopK}),
                call.whole<float>(weights, "weights", {tokens, kTopK}),
                call.whole<bf16>(activations, "activations", {tokens, kWidth})};
  call.launch(pick_and_activate, {dim3(tokens), kThreads}, p);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(kiln_fused, library) {
  library.def(
      "route(Tensor! ids, Tensor! weights, Tensor! activations, Tensor projected, Tensor bias, Tensor? padding,"
      " float scale) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(kiln_fused, CompositeExplicitAutograd, library) { library.impl("route", TORCH_BOX(&route)); }

}  // namespace kiln::fused
