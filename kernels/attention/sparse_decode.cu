// torch.ops.kiln_attention: checks the tensors and launches the kernels.
#include <algorithm>
#include <climits>
#include <initializer_list>

#include "../common/launch.cuh"
#include "../common/tensor_map.h"
#include "../common/torch_abi.h"
#include "kernel.cuh"
#include "values.cuh"

namespace kiln::attention {
namespace {

static_assert(sizeof(Shared<2>) <= 227 * 1024 && sizeof(Shared<kMaxSplits>) <= 227 * 1024);

constexpr int kMaxTokens = 65535;  // the grid's height

// Refuses by name what the kernel cannot take. Only one dimension need be dense, counted from the end.
template <class T>
T* checked(const Tensor& tensor, const char* name, ScalarType type, const char* type_name,
           std::initializer_list<int64_t> shape, int device, int64_t alignment, int64_t dense_axis = -1) {
  STD_TORCH_CHECK(tensor.is_cuda() && tensor.get_device_index() == device, name, " must be on the same GPU as the first input");
  STD_TORCH_CHECK(tensor.scalar_type() == type, name, " must be ", type_name);
  STD_TORCH_CHECK(tensor.dim() == static_cast<int64_t>(shape.size()), name, " must have ", shape.size(),
                  " dimensions, not ", tensor.dim());
  bool aligned = reinterpret_cast<uintptr_t>(tensor.data_ptr()) % alignment == 0;
  int axis = 0;
  for (const int64_t size : shape) {
    STD_TORCH_CHECK(tensor.size(axis) == size, name, " must have size ", size, " in dimension ", axis, ", not ",
                    tensor.size(axis));
    if (size > 1 && axis == tensor.dim() + dense_axis) {
      STD_TORCH_CHECK(tensor.stride(axis) == 1, name, " must be contiguous in its ",
                      dense_axis == -1 ? "last" : "last but one", " dimension");
    } else if (size > 1) {
      aligned = aligned && tensor.stride(axis) * sizeof(T) % alignment == 0;
    }
    ++axis;
  }
  STD_TORCH_CHECK(aligned, name, " must have its rows aligned to ", alignment, " bytes");
  return static_cast<T*>(tensor.data_ptr());
}

void check_splits(int64_t splits) {
  STD_TORCH_CHECK(1 <= splits && splits <= kMaxSplits, "there must be 1 to ", kMaxSplits, " splits, not ", splits);
}

// Not to be copied: the configuration points at the attributes.
struct Launch {
  void (*kernel)(Call);
  cudaLaunchAttribute attributes[2]{};
  cudaLaunchConfig_t config;

  Launch(int splits, int slots, bool clustered, cudaStream_t stream)
      : kernel(splits <= 2 ? attend<Shared<2>> : attend<Shared<kMaxSplits>>),
        config{dim3(splits, slots), dim3(kThreads), splits <= 2 ? sizeof(Shared<2>) : sizeof(Shared<kMaxSplits>), stream,
               attributes, clustered ? 2u : 1u} {
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {static_cast<unsigned>(splits), 1, 1};
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, config.dynamicSmemBytes),
               "set up the attention kernel, which needs an H100 or H200");
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
               "allow clusters of more than 8 blocks");
  }
};

// How many clusters of this size the GPU runs at once.
int64_t resident_clusters(int64_t device, int64_t size) {
  check_splits(size);
  const DeviceGuard guard(device);
  Launch launch(size, 1, true, nullptr);
  int count = 0;
  if (size == 1) {
    check_cuda(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, launch.kernel, kThreads, launch.config.dynamicSmemBytes),
               "count the blocks that fit");
    return count * multiprocessors(device);
  }
  launch.config.attrs = &launch.attributes[1], launch.config.numAttrs = 1;
  const cudaError_t status = cudaOccupancyMaxActiveClusters(&count, launch.kernel, &launch.config);
  if (status == cudaErrorInvalidClusterSize) {
    cudaGetLastError();
    return 0;
  }
  check_cuda(status, "count the clusters that fit");
  return count;
}

int64_t workspace_bytes(int64_t tokens, int64_t splits) { return tokens * splits * sizeof(Partial); }

// A row is nine lines of 128 bytes. With this swizzle, eight rows are read without bank conflicts and need no padding,
// which would halve the copy engine's speed.
CUtensorMap map_of_rows(const void* cache, int64_t rows) {
  const cuuint64_t sizes[] = {kLineBytes / 2, kRowLines, static_cast<cuuint64_t>(rows)}, strides[] = {kLineBytes, kRowBytes};
  const cuuint32_t box[] = {kLineBytes / 2, kRowLines, 1}, dense[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status = tensor_map_encoder()(&map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3, const_cast<void*>(cache), sizes, strides,
                                               box, dense, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                               CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  STD_TORCH_CHECK(status == CUDA_SUCCESS, "the driver refused a tensor map, with error ", static_cast<int>(status));
  return map;
}

// The tokens are spread over `slots` rows of the grid, if those are more.
// Without a workspace, a token's blocks are a cluster. With `keep_rows`, L2 keeps a row for the tokens that follow.
void sparse_decode(Tensor out, std::optional<Tensor> workspace, Tensor q_latent, Tensor q_rope, Tensor cache,
                   Tensor indices, Tensor counts, double scale, int64_t splits, int64_t slots, bool keep_rows) {
  STD_TORCH_CHECK(q_latent.is_cuda(), "q_latent must be on a GPU");
  STD_TORCH_CHECK(q_latent.dim() == 3, "q_latent must have 3 dimensions, not ", q_latent.dim());
  STD_TORCH_CHECK(cache.dim() == 2 && indices.dim() == 2, "cache and indices must have 2 dimensions");
  const int device = q_latent.get_device_index();
  const int64_t tokens = q_latent.size(0), heads = q_latent.size(1), rows = cache.size(0), selected = indices.size(1);
  STD_TORCH_CHECK(1 <= tokens && tokens <= kMaxTokens, "there must be 1 to ", kMaxTokens, " tokens, not ", tokens);
  STD_TORCH_CHECK(1 <= heads && heads <= kHeads, "there must be 1 to ", kHeads, " heads, not ", heads);
  STD_TORCH_CHECK(1 <= rows && rows <= INT_MAX, "cache must have 1 to ", INT_MAX, " rows, not ", rows);
  STD_TORCH_CHECK(1 <= selected && selected <= kMaxSelected, "a token must have 1 to ", kMaxSelected, " indices, not ", selected);
  check_splits(splits);
  STD_TORCH_CHECK(0 <= slots && slots <= kMaxTokens, "there must be 0 to ", kMaxTokens, " slots, not ", slots);

  const auto floats = [&](const Tensor& tensor, const char* name, std::initializer_list<int64_t> shape) {
    return checked<__nv_bfloat16>(tensor, name, ScalarType::BFloat16, "bfloat16", shape, device, 16);
  };
  Call call{};
  call.latent = {floats(q_latent, "q_latent", {tokens, heads, kLatent}), q_latent.stride(0), q_latent.stride(1)};
  call.rope = {floats(q_rope, "q_rope", {tokens, heads, kRope}), q_rope.stride(0), q_rope.stride(1)};
  call.cache = reinterpret_cast<const uint8_t*>(floats(cache, "cache", {rows, kLatent + kRope}));
  call.out = floats(out, "out", {tokens, heads, kLatent});
  STD_TORCH_CHECK(cache.is_contiguous() && out.is_contiguous(), "cache and out must be contiguous");
  call.indices = checked<int32_t>(indices, "indices", ScalarType::Int, "int32", {tokens, selected}, device, 4);
  call.counts = checked<int32_t>(counts, "counts", ScalarType::Int, "int32", {tokens}, device, 4);
  call.index_stride = indices.stride(0);
  call.eviction = keep_rows ? kEvictNormal : kEvictFirst;
  call.share = (kStrips + splits - 1) / splits;
  call.cache_rows = rows, call.tokens = tokens, call.heads = heads, call.selected = selected, call.splits = splits;
  call.scale_log2 = scale * M_LOG2E;
  if (workspace && splits > 1) {
    call.partials = reinterpret_cast<Partial*>(
        checked<uint8_t>(*workspace, "workspace", ScalarType::Byte, "uint8", {workspace_bytes(tokens, splits)}, device, 16));
  }

  const DeviceGuard guard(device);
  const cudaStream_t stream = current_stream(device);
  const Launch launch(splits, std::max(tokens, slots), call.clustered(), stream);
  call.rows = map_of_rows(call.cache, rows);
  check_cuda(cudaLaunchKernelEx(&launch.config, launch.kernel, call), "launch the attention kernel");
  if (call.partials) {
    check_cuda(launch_early(splits <= 4 ? combine<4> : combine<kMaxSplits>, dim3(kStrips / 8, tokens), 32 * kMergeWarps, 0, stream, call),
               "combine the splits");
  }
}

// The operands are those of `torch.bmm`: [heads, tokens, 512] and [heads, 512, 256].
void project(Tensor out, Tensor latent, Tensor weights) {
  STD_TORCH_CHECK(latent.is_cuda(), "latent must be on a GPU");
  STD_TORCH_CHECK(latent.dim() == 3, "latent must have 3 dimensions, not ", latent.dim());
  constexpr int kMost = kMaxValueTiles * kValueTileTokens;
  const int device = latent.get_device_index();
  const int64_t heads = latent.size(0), tokens = latent.size(1);
  STD_TORCH_CHECK(1 <= tokens && tokens <= kMost, "there must be 1 to ", kMost, " tokens, not ", tokens);
  STD_TORCH_CHECK(1 <= heads && heads <= kHeads, "there must be 1 to ", kHeads, " heads, not ", heads);

  const auto floats = [&](const Tensor& tensor, const char* name, std::initializer_list<int64_t> shape, int dense_axis) {
    return checked<__nv_bfloat16>(tensor, name, ScalarType::BFloat16, "bfloat16", shape, device, 16, dense_axis);
  };
  const ValueCall call{{floats(latent, "latent", {heads, tokens, kLatent}, -1), latent.stride(1), latent.stride(0)},
                       floats(weights, "weights", {heads, kLatent, kValue}, -2), weights.stride(0), weights.stride(2),
                       floats(out, "out", {heads, tokens, kValue}, -1), out.stride(1), out.stride(0),
                       static_cast<int>(tokens)};
  constexpr void (*kKernels[kMaxValueTiles])(ValueCall) = {project_values<1>, project_values<2>, project_values<3>, project_values<4>};
  const int tiles = (tokens + kValueTileTokens - 1) / kValueTileTokens;
  const DeviceGuard guard(device);
  check_cuda(launch_early(kKernels[tiles - 1], dim3(kValue / 32 / kValueGroups, heads), kValueThreads, tiles * sizeof(ValueTile),
                          current_stream(device), call),
             "launch the value product");
}

}  // namespace

STABLE_TORCH_LIBRARY(kiln_attention, library) {
  library.def("resident_clusters(int device, int size) -> int");
  library.def("workspace_bytes(int tokens, int splits) -> int");
  library.def(
      "sparse_decode(Tensor! out, Tensor!? workspace, Tensor q_latent, Tensor q_rope, Tensor cache, Tensor indices,"
      " Tensor counts, float scale, int splits, int slots, bool keep_rows) -> ()");
  library.def("project_values(Tensor! out, Tensor latent, Tensor weights) -> ()");
}

// Registered for every backend, so that a tensor on the CPU gets the checks' message and not the dispatcher's.
STABLE_TORCH_LIBRARY_IMPL(kiln_attention, CompositeExplicitAutograd, library) {
  library.impl("resident_clusters", TORCH_BOX(&resident_clusters));
  library.impl("workspace_bytes", TORCH_BOX(&workspace_bytes));
  library.impl("sparse_decode", TORCH_BOX(&sparse_decode));
  library.impl("project_values", TORCH_BOX(&project));
}

}  // namespace kiln::attention
