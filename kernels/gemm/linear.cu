// torch.ops.kiln_gemm.linear: checks the operands and the plan, lays out shared memory, and launches.

#include <algorithm>
#include <array>
#include <atomic>
#include <optional>
#include <utility>
#include <vector>

#include "../common/tensor_map.h"
#include "../common/torch_abi.h"
#include "kernel.cuh"

namespace kiln::gemm {
namespace {

constexpr int kMaxTokens = 64;
constexpr int kMaxSplits = 16;
constexpr int kMaxStages = 16;
constexpr int kMaxSharedBytes = 227 * 1024;
constexpr int kReservedSharedBytes = 1024;  // what the system takes for each block

// The fields of kiln_kernels.gemm._plans.Plan, which documents them, in its order.
struct Plan {
  int rows, splits, depth, shared_kib, window, prefetch, lead;
};

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

Plan read_plan(const std::vector<int64_t>& values, int max_rows) {
  STD_TORCH_CHECK(values.size() == sizeof(Plan) / sizeof(int), "a plan has ", sizeof(Plan) / sizeof(int),
                  " fields, not ", values.size());
  auto field = [&, next = 0](const char* name, int least, int most) mutable {
    const int64_t value = values[next++];
    STD_TORCH_CHECK(least <= value && value <= most, "the plan's ", name, " must be from ", least, " to ", most,
                    ", not ", value);
    return static_cast<int>(value);
  };
  const Plan plan{field("rows", 8, max_rows),  field("splits", 1, kMaxSplits), field("depth", 1, 16),
                  field("shared_kib", 1, 228), field("window", 1, 1024),       field("prefetch", 0, 1024),
                  field("lead", 0, 1024)};
  STD_TORCH_CHECK(plan.rows % 8 == 0, "the plan's rows must be a multiple of 8, not ", plan.rows);
  return plan;
}

void check_matrix(const Tensor& matrix, const char* name, const Tensor& x) {
  STD_TORCH_CHECK(matrix.dim() == 2, name, " must have two dimensions, not ", matrix.dim());
  STD_TORCH_CHECK(matrix.is_cuda() && matrix.get_device_index() == x.get_device_index(),
                  "x, weight and out must be on one GPU");
  STD_TORCH_CHECK(matrix.stride(1) == 1 && (matrix.size(0) == 1 || matrix.stride(0) % 8 == 0) &&
                      reinterpret_cast<uintptr_t>(matrix.data_ptr()) % 16 == 0,
                  "the rows of ", name, " must be contiguous and aligned to 16 bytes");
}

void check_factors(const Tensor& x, const Tensor& weight) {
  check_matrix(x, "x", x);
  check_matrix(weight, "weight", x);
  STD_TORCH_CHECK(x.scalar_type() == ScalarType::BFloat16 && weight.scalar_type() == ScalarType::BFloat16,
                  "x and weight must be bfloat16");
  const int64_t tokens = x.size(0), n = weight.size(0), k = weight.size(1);
  STD_TORCH_CHECK(1 <= tokens && tokens <= kMaxTokens, "x must have 1 to ", kMaxTokens, " rows, not ", tokens);
  STD_TORCH_CHECK(x.size(1) == k, "x has ", x.size(1), " columns but weight has ", k);
  // The upper bounds keep every index within 32 bits and the grid within its limit.
  STD_TORCH_CHECK(n > 0 && n % 8 == 0 && n < 1 << 19, "weight's rows must be a multiple of 8 below 2^19, not ", n);
  STD_TORCH_CHECK(k > 0 && k % kSlab == 0 && k < 1 << 24, "weight's columns must be a multiple of ", kSlab,
                  " below 2^24, not ", k);
}

void check_output(const Tensor& out, const Tensor& x, int64_t n) {
  const int64_t tokens = x.size(0);
  check_matrix(out, "out", x);
  STD_TORCH_CHECK(out.scalar_type() == ScalarType::BFloat16 || out.scalar_type() == ScalarType::Float,
                  "out must be bfloat16 or float32");
  STD_TORCH_CHECK(out.size(0) == tokens && out.size(1) == n && out.is_contiguous(), "out must be a contiguous ",
                  tokens, " x ", n, " matrix");
}

// Views a matrix as (column within a slab, row, slab), so that one copy brings several slabs, each laid out
// as wgmma wants it. Rows and slabs beyond the matrix read as zeros.
CUtensorMap slab_map(const Tensor& matrix, int box_rows, int box_slabs) {
  const cuuint64_t rows = matrix.size(0), columns = matrix.size(1);
  const cuuint64_t sizes[] = {kSlab, rows, columns / kSlab};
  const cuuint64_t strides[] = {2 * (rows == 1 ? columns : matrix.stride(0)), kSlabBytes};
  const cuuint32_t box[] = {kSlab, static_cast<cuuint32_t>(box_rows), static_cast<cuuint32_t>(box_slabs)};
  const cuuint32_t dense[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      tensor_map_encoder()(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3, matrix.data_ptr(), sizes, strides, box, dense,
                           CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                           CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  STD_TORCH_CHECK(status == CUDA_SUCCESS, "the driver refused a tensor map, with error ", static_cast<int>(status));
  return map;
}

using Kernel = void (*)(CUtensorMap, CUtensorMap, CUtensorMap, Params);

// The kernel for a tile of tokens, with its limits raised on this device.
template <typename Out, int... Index>
Kernel kernel_for(int tile_tokens, int device, std::integer_sequence<int, Index...>) {
  static constexpr Kernel kernels[] = {decode_gemm<kPatchTokens * (Index + 1), Out>...};
  static std::array<std::atomic<uint64_t>, sizeof...(Index)> prepared_devices;
  const int index = tile_tokens / kPatchTokens - 1;
  const Kernel kernel = kernels[index];
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if (!(prepared_devices[index] & bit)) {
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kMaxSharedBytes),
               "prepare the decode GEMM, which needs an H100 or H200");
    // Without this a multiprocessor may be set up with too little shared memory for the next grid to join.
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 100),
               "prefer shared memory to L1");
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
               "allow clusters of 16 blocks");
    prepared_devices[index] |= bit;
  }
  return kernel;
}

// The most that one block is sent, by the rules of output.cuh.
int inbox_patches(const Plan& plan, int warp_patches) {
  const int warps = ceil_div(plan.rows, kPatchRows);
  if (plan.splits == 1) return 0;
  if (plan.splits == 2) return ceil_div(warps, 2) * warp_patches;
  return ceil_div(warps * warp_patches, plan.splits) * plan.splits;
}

// Gives the ring all the shared memory that the inbox leaves of the plan's allowance. Returns the total.
int lay_out(Params& p, const Plan& plan, int tile_tokens) {
  const int inbox = inbox_patches(plan, tile_tokens / kPatchTokens) * kPatchBytes;
  const int weight_stage = plan.depth * plan.rows * kSlabBytes, x_stage = plan.depth * tile_tokens * kSlabBytes;
  const int overread = (ceil_div(plan.rows, kGroupRows) * kGroupRows - plan.rows) * kSlabBytes;
  const int allowance = plan.shared_kib * 1024 - kReservedSharedBytes - Ring::barrier_bytes(kMaxStages);
  const auto bytes = [&](int stages) { return stages * weight_stage + std::max(stages * x_stage + inbox, overread); };
  p.stages = std::min(kMaxStages, p.steps + (p.longer_blocks > 0));
  while (p.stages > 0 && bytes(p.stages) > allowance) --p.stages;
  STD_TORCH_CHECK(p.stages > 0, "the plan does not fit in ", plan.shared_kib, " KiB of shared memory");
  p.window = std::min(plan.window, p.stages);
  p.weight_stage = weight_stage, p.x_stage = x_stage;
  p.x_ring = p.stages * weight_stage;
  p.inbox = p.x_ring + p.stages * x_stage;
  p.barriers = bytes(p.stages);
  return p.barriers + Ring::barrier_bytes(p.stages);
}

void multiply_stack(const Tensor& out, const Tensor& x, const Tensor& weight, const std::optional<Tensor>& lower,
                    const std::vector<int64_t>& plan_fields, bool dependent_launch) {
  check_factors(x, weight);
  if (lower) check_factors(x, *lower);
  const int upper_rows = weight.size(0), lower_rows = lower ? lower->size(0) : 0;
  check_output(out, x, upper_rows + lower_rows);
  const bool float_out = out.scalar_type() == ScalarType::Float;
  const Plan plan = read_plan(plan_fields, kGroupRows * (float_out ? kMaxGroups<float> : kMaxGroups<__nv_bfloat16>));
  const int tokens = x.size(0), steps = ceil_div(weight.size(1) / kSlab, plan.depth);
  STD_TORCH_CHECK(plan.splits <= steps, "the plan splits ", steps, " steps between ", plan.splits, " blocks");
  const int tile_tokens = ceil_div(tokens, kPatchTokens) * kPatchTokens;

  Params p{};
  p.out = out.data_ptr(), p.tokens = tokens, p.n = upper_rows + lower_rows;
  p.upper_rows = upper_rows, p.upper_tiles = ceil_div(upper_rows, plan.rows);
  p.rows = plan.rows, p.depth = plan.depth, p.prefetch = plan.prefetch, p.lead = plan.lead;
  p.steps = steps / plan.splits, p.longer_blocks = steps % plan.splits;
  const int tiles = p.upper_tiles + ceil_div(lower_rows, plan.rows);

  const int device = x.get_device_index();
  const DeviceGuard guard(device);
  constexpr auto widths = std::make_integer_sequence<int, kMaxTokens / kPatchTokens>{};
  const Kernel kernel = float_out ? kernel_for<float>(tile_tokens, device, widths)
                                  : kernel_for<__nv_bfloat16>(tile_tokens, device, widths);

  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = dependent_launch;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(plan.splits), 1, 1};

  cudaLaunchConfig_t launch{};
  launch.gridDim = dim3(plan.splits, tiles);
  launch.blockDim = dim3(128 * ceil_div(plan.rows, kGroupRows) + kLoaderThreads);
  launch.dynamicSmemBytes = lay_out(p, plan, tile_tokens);
  launch.stream = current_stream(device);
  launch.attrs = attributes;
  launch.numAttrs = plan.splits > 1 ? 2 : 1;
  const CUtensorMap upper_map = slab_map(weight, plan.rows, plan.depth);
  check_cuda(cudaLaunchKernelEx(&launch, kernel, upper_map, lower ? slab_map(*lower, plan.rows, plan.depth) : upper_map,
                                slab_map(x, tile_tokens, plan.depth), p),
             "launch the decode GEMM");
}

void linear(Tensor out, Tensor x, Tensor weight, std::vector<int64_t> plan, bool dependent_launch) {
  multiply_stack(out, x, weight, std::nullopt, plan, dependent_launch);
}

// As if `lower`'s rows followed `weight`'s.
void stacked_linear(Tensor out, Tensor x, Tensor weight, Tensor lower, std::vector<int64_t> plan) {
  multiply_stack(out, x, weight, lower, plan, true);
}

}  // namespace

STABLE_TORCH_LIBRARY(kiln_gemm, library) {
  library.def("linear(Tensor! out, Tensor x, Tensor weight, int[] plan, bool dependent_launch) -> ()");
  library.def("stacked_linear(Tensor! out, Tensor x, Tensor weight, Tensor lower, int[] plan) -> ()");
}

// Registered for every backend, so that a tensor on the CPU gets the checks' message and not the dispatcher's.
STABLE_TORCH_LIBRARY_IMPL(kiln_gemm, CompositeExplicitAutograd, library) {
  library.impl("linear", TORCH_BOX(&linear));
  library.impl("stacked_linear", TORCH_BOX(&stacked_linear));
}

}  // namespace kiln::gemm
