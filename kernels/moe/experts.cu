// torch.ops.kiln_moe.experts, for decode: picks the kernels' shapes.
#include <algorithm>

#include "checks.h"
#include "layer.cuh"

namespace kiln::moe {
namespace {

using WidePanel = Shape<16, 4>;
using NarrowPanel = Shape<8, 8>;  // for gate and up together when experts are only 256 wide

int64_t workspace_bytes(int64_t tokens, int64_t top_k, int64_t hidden, int64_t width) {
  check_sizes(tokens, kMaxTokens, top_k, hidden, width);
  return Workspace(tokens * top_k, hidden, width).bytes;
}

void launch_layer(const Layer& layer, const Tensor& workspace, int device) {
  const int64_t needed = workspace_bytes(layer.routes.tokens, layer.routes.top_k, layer.hidden, layer.width);
  uint8_t* scratch = checked_scratch(workspace, "workspace", needed, device);

  const DeviceGuard guard(device);
  const auto run = 2 * layer.width % WidePanel::kPanelOutputs == 0 ? run_layer<WidePanel, WidePanel>
                                                                   : run_layer<NarrowPanel, WidePanel>;
  check_cuda(run(layer, scratch, std::min(multiprocessors(device), kMaxBlocks), current_stream(device)),
             "launch the expert kernels, which need an H100 or H200");
}

void experts(Tensor out, Tensor workspace, Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor gate_up_weights,
             Tensor gate_up_scales, Tensor gate_up_global_scales, Tensor down_weights, Tensor down_scales,
             Tensor down_global_scales) {
  const Layer layer = checked_layer(kMaxTokens, out, x, topk_ids, topk_weights, gate_up_weights, gate_up_scales,
                                    gate_up_global_scales, down_weights, down_scales, down_global_scales);
  launch_layer(layer, workspace, x.get_device_index());
}

void experts_and_shared(Tensor out, Tensor workspace, Tensor x, Tensor topk_ids, Tensor topk_weights,
                        Tensor gate_up_weights, Tensor gate_up_scales, Tensor gate_up_global_scales,
                        Tensor down_weights, Tensor down_scales, Tensor down_global_scales, Tensor shared_activations,
                        Tensor shared_down) {
  Layer layer = checked_layer(kMaxTokens, out, x, topk_ids, topk_weights, gate_up_weights, gate_up_scales,
                              gate_up_global_scales, down_weights, down_scales, down_global_scales);
  const int device = x.get_device_index();
  const auto matrix = [&](const Tensor& tensor, const char* name, int64_t rows, int64_t columns) {
    return checked<__nv_bfloat16>(tensor, name, ScalarType::BFloat16, "bfloat16", {rows, columns}, device);
  };
  layer.shared = {matrix(shared_activations, "shared activations", layer.routes.tokens, layer.width),
                  matrix(shared_down, "shared down", layer.hidden, layer.width)};
  launch_layer(layer, workspace, device);
}

}  // namespace

STABLE_TORCH_LIBRARY(kiln_moe, library) {
  library.def("workspace_bytes(int tokens, int top_k, int hidden, int width) -> int");
  library.def(
      "experts(Tensor! out, Tensor! workspace, Tensor x, Tensor topk_ids, Tensor topk_weights,"
      " Tensor gate_up_weights, Tensor gate_up_scales, Tensor gate_up_global_scales,"
      " Tensor down_weights, Tensor down_scales, Tensor down_global_scales) -> ()");
  library.def(
      "experts_and_shared(Tensor! out, Tensor! workspace, Tensor x, Tensor topk_ids, Tensor topk_weights,"
      " Tensor gate_up_weights, Tensor gate_up_scales, Tensor gate_up_global_scales,"
      " Tensor down_weights, Tensor down_scales, Tensor down_global_scales,"
      " Tensor shared_activations, Tensor shared_down) -> ()");
}

// Registered for every backend, so that a tensor on the CPU gets the checks' message and not the dispatcher's.
STABLE_TORCH_LIBRARY_IMPL(kiln_moe, CompositeExplicitAutograd, library) {
  library.impl("workspace_bytes", TORCH_BOX(&workspace_bytes));
  library.impl("experts", TORCH_BOX(&experts));
  library.impl("experts_and_shared", TORCH_BOX(&experts_and_shared));
}

}  // namespace kiln::moe
