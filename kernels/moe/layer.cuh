// The expert layer: four kernels, each launched while the one before still runs.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>

#include "../common/launch.cuh"
#include "finish.cuh"
#include "project.cuh"

namespace kiln::moe {

constexpr int kMaxPanelOutputs = 1024;
constexpr int kMaxBlocks = 132;  // the multiprocessors of the largest Hopper

// Byte offsets into the scratch memory. Nothing in it outlives a call, and it needs no clearing.
struct Workspace {
  size_t sums = 0, spills, activations, places, bytes;

  Workspace(size_t routes, int hidden, int width) {
    spills = sums + routes * std::max(hidden, 2 * width) * sizeof(float);
    activations = spills + kMaxBlocks * sizeof(float) * kGroupRows * kMaxPanelOutputs;
    places = activations + routes * width * sizeof(__nv_bfloat16);
    bytes = places + routes * sizeof(Place);
  }
};

template <class... Parameters, class... Arguments>
cudaError_t launch(void (*kernel)(Parameters...), dim3 grid, int threads, int shared_bytes, cudaStream_t stream,
                   Arguments... arguments) {
  // Kernels can share a multiprocessor only if they agree on how its memory is split with the L1 cache.
  const cudaError_t status =
      cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared);
  return status != cudaSuccess ? status : launch_early(kernel, grid, threads, shared_bytes, stream, arguments...);
}

template <class S>
Plan make_plan(int inputs, int outputs, int blocks, float* sums, float* spills) {
  static_assert(S::kPanelOutputs <= kMaxPanelOutputs);
  static_assert(sizeof(typename S::Shared) > 114 << 10, "two blocks could land on one multiprocessor");
  return {outputs, S::kPanelOutputs, outputs / S::kPanelOutputs, inputs / S::kStepInputs, blocks, sums, spills};
}

template <class GateUp, class Down>
cudaError_t run_layer(const Layer& layer, uint8_t* scratch, int blocks, cudaStream_t stream) {
  const int routes = layer.routes.tokens * layer.routes.top_k, per_block = 4 * kFinishThreads;
  static_assert(Down::kPanelOutputs % (4 * kFinishThreads) == 0, "a block of the sum must lie within one panel");
  const Workspace at(routes, layer.hidden, layer.width);
  const auto sums = reinterpret_cast<float*>(scratch + at.sums);
  const auto spills = reinterpret_cast<float*>(scratch + at.spills);
  const auto activations = reinterpret_cast<__nv_bfloat16*>(scratch + at.activations);
  const auto places = reinterpret_cast<Place*>(scratch + at.places);
  const Plan gate_up = make_plan<GateUp>(layer.hidden, 2 * layer.width, blocks, sums, spills);
  const Plan down = make_plan<Down>(layer.width, layer.hidden, blocks, sums, spills);
  const bool has_shared = layer.shared.activations != nullptr;
  const SharedDown shared{layer.shared, layer.result, layer.routes.tokens, layer.hidden,
                          has_shared ? layer.hidden / (kFinishThreads / 32 * SharedDown::kWarpOutputs) : 0};
  const Bytes shared_weights{reinterpret_cast<const uint8_t*>(layer.shared.down),
                             has_shared ? sizeof(__nv_bfloat16) * layer.hidden * layer.width : 0};

  cudaError_t status = launch(project<GateUp>, blocks, GateUp::kThreads, sizeof(typename GateUp::Shared), stream,
                              Projection{layer.routes, layer.gate_up, gate_up, layer.inputs, places, shared_weights});
  if (status != cudaSuccess) return status;
  const bool few = layer.routes.tokens <= kFewTokens;
  status = launch(few ? activate<true> : activate<false>,
                  shared.blocks + (routes * layer.width + per_block - 1) / per_block, kFinishThreads, 0, stream, gate_up,
                  places, routes, activations, shared);
  if (status != cudaSuccess) return status;
  status = launch(project<Down>, blocks, Down::kThreads, sizeof(typename Down::Shared), stream,
                  Projection{layer.routes, layer.down, down, activations, nullptr});
  if (status != cudaSuccess) return status;
  return launch(few ? combine<true> : combine<false>, dim3(layer.hidden / per_block, layer.routes.tokens),
                kFinishThreads, 0, stream, down, places, layer.route_weights, layer.routes.top_k, layer.result,
                has_shared);
}

}  // namespace kiln::moe
