// What an expert layer is given, for decode and prefill alike.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

namespace kiln::moe {

constexpr int kMaxExperts = 256;
constexpr int kMaxTopK = 8;

struct Routes {
  const int32_t* ids;  // [tokens, top_k]; an id that names no expert, as in a padded row, adds nothing
  int tokens, top_k, experts;
};

struct Matrices {
  const uint8_t* weights;      // [experts, inputs / 16, outputs / 64, kTileWeightBytes]
  const uint8_t* scales;       // [experts, inputs / 16, outputs / 64, kTileScaleBytes]
  const float* global_scales;  // [experts]
};

// The second half of a BF16 expert that serves every token, and is as wide as the routed ones.
struct SharedExpert {
  const __nv_bfloat16* activations;  // [tokens, width]; null if the layer has none
  const __nv_bfloat16* down;         // [hidden, width]
};

struct Layer {
  Routes routes;
  const float* route_weights;
  const __nv_bfloat16* inputs;
  Matrices gate_up, down;
  int hidden, width;
  __nv_bfloat16* result;
  SharedExpert shared;
};

}  // namespace kiln::moe
