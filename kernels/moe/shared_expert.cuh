// The shared expert's down projection, in the shadow of the routed experts' gate and up.
//
// It has all of that kernel's time and only the registers that it leaves, so operands go straight from L2 to the
// tensor cores. A lane reads eight consecutive inputs of both, which permutes the sum and nothing else.
#pragma once

#include "nvfp4.cuh"
#include "operands.cuh"

namespace kiln::moe {

struct SharedDown {
  static constexpr int kWarpOutputs = 16;

  SharedExpert expert;
  __nv_bfloat16* result;
  int tokens, hidden, blocks;

  // A pass over the weights serves `Octets` of tokens, and fetches `Batch` times 32 inputs at once.
  template <int Octets, int Batch>
  __device__ __forceinline__ void multiply(int width) const {
    const int lane = threadIdx.x % 32, chunks = width / 8;
    const int output = (blockIdx.x * blockDim.x + threadIdx.x) / 32 * kWarpOutputs + lane / 4 * 2;
    const uint4* weights = reinterpret_cast<const uint4*>(expert.down) + output * chunks;
    const uint4* inputs = reinterpret_cast<const uint4*>(expert.activations);
#pragma unroll 1
    for (int first = 0; first < tokens; first += 8 * Octets) {
      float sums[Octets][4] = {};
#pragma unroll Batch
      for (int step = 0; step < chunks / 4; ++step) {
        const int chunk = 4 * step + lane % 4;
        const uint4 even = __ldcg(weights + chunk), odd = __ldcg(weights + chunks + chunk);
#pragma unroll
        for (int octet = 0; octet < Octets; ++octet) {
          const uint4 input = inputs[min(first + 8 * octet + lane / 4, tokens - 1) * chunks + chunk];
          multiply_add(sums[octet], {even.x, odd.x, even.y, odd.y}, input.x, input.y);
          multiply_add(sums[octet], {even.z, odd.z, even.w, odd.w}, input.z, input.w);
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * Octets; ++i) {
        const int token = first + i / 2 * 8 + lane % 4 * 2 + i % 2;
        if (token >= tokens) continue;
        *reinterpret_cast<__nv_bfloat162*>(result + token * hidden + output) =
            __floats2bfloat162_rn(sums[i / 2][i % 2], sums[i / 2][2 + i % 2]);
      }
    }
  }
};

}  // namespace kiln::moe
