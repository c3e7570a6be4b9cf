// One call of an operator: its tensors, refused by name if the kernel cannot take them, and its launch.
#pragma once

#include <initializer_list>
#include <utility>

#include "../common/torch_abi.h"
#include "glm.cuh"

namespace kiln::fused {

constexpr int64_t kAny = -1;  // in a shape

using Dtype = std::pair<ScalarType, const char*>;
inline Dtype dtype_of(const bf16*) { return {ScalarType::BFloat16, "bfloat16"}; }
inline Dtype dtype_of(const float*) { return {ScalarType::Float, "float32"}; }
inline Dtype dtype_of(const __nv_fp8_e4m3*) { return {ScalarType::Float8_e4m3fn, "float8_e4m3fn"}; }
inline Dtype dtype_of(const uint8_t*) { return {ScalarType::Byte, "uint8"}; }
inline Dtype dtype_of(const int32_t*) { return {ScalarType::Int, "int32"}; }
inline Dtype dtype_of(const int64_t*) { return {ScalarType::Long, "int64"}; }
inline Dtype dtype_of(const bool*) { return {ScalarType::Bool, "bool"}; }

struct Grid {
  dim3 blocks;
  int threads, shared_bytes = 0;
  unsigned cluster = 1;  // blocks along x
  // The share of a multiprocessor's memory, in percent, that is not L1 cache. Kernels run side by side only if they agree.
  int carveout = 100;
};

class Call {
 public:
  // The tensor has a row for each token, and names the GPU.
  Call(const Tensor& lead, const char* name, int most = kMaxTokens) {
    STD_TORCH_CHECK(lead.is_cuda(), name, " must be on a GPU");
    STD_TORCH_CHECK(lead.dim() > 0 && 1 <= lead.size(0) && lead.size(0) <= most, name, " must have 1 to ", most, " rows");
    device = lead.get_device_index(), tokens = lead.size(0);
  }

  // Each row is contiguous, and aligned to `alignment` bytes.
  template <class T>
  Rows<T> rows(const Tensor& tensor, const char* name, std::initializer_list<int64_t> shape,
               size_t alignment = 16) const {
    const auto [type, type_name] = dtype_of(static_cast<T*>(nullptr));
    STD_TORCH_CHECK(tensor.is_cuda() && tensor.get_device_index() == device, name, " must be on the others' GPU");
    STD_TORCH_CHECK(tensor.scalar_type() == type, name, " must be ", type_name);
    STD_TORCH_CHECK(tensor.dim() == static_cast<int64_t>(shape.size()), name, " must have ", shape.size(),
                    " dimensions, not ", tensor.dim());
    int64_t inner = 1;
    for (int axis = shape.size() - 1; axis >= 0; inner *= tensor.size(axis--)) {
      const int64_t size = tensor.size(axis), wanted = shape.begin()[axis];
      STD_TORCH_CHECK(wanted == kAny || size == wanted, name, " must have size ", wanted, " in dimension ", axis,
                      ", not ", size);
      STD_TORCH_CHECK(size > 0, name, " must not be empty");
      STD_TORCH_CHECK(axis == 0 || size == 1 || tensor.stride(axis) == inner, "the rows of ", name,
                      " must be contiguous");
    }
    const int64_t stride = tensor.size(0) == 1 ? inner : tensor.stride(0);
    STD_TORCH_CHECK(reinterpret_cast<uintptr_t>(tensor.data_ptr()) % alignment == 0 &&
                        (shape.size() == 1 || stride * sizeof(T) % alignment == 0),
                    "the rows of ", name, " must be aligned to ", alignment, " bytes");
    return {static_cast<T*>(tensor.data_ptr()), stride};
  }

  template <class T>
  T* whole(const Tensor& tensor, const char* name, std::initializer_list<int64_t> shape, size_t alignment = 16) const {
    T* first = rows<T>(tensor, name, shape, alignment).first;
    STD_TORCH_CHECK(tensor.is_contiguous(), name, " must be contiguous");
    return first;
  }

  // The kernel may start while the one before it still runs.
  template <class... Parameters, class... Arguments>
  void launch(void (*kernel)(Parameters...), Grid grid, Arguments... arguments) const {
    constexpr const char* kAction = "launch a fused kernel, which needs an H100 or H200";
    const DeviceGuard guard(device);
    check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, grid.carveout), kAction);
    if (grid.shared_bytes > 48 << 10) {
      check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 227 << 10), kAction);
    }
    cudaLaunchAttribute attributes[2] = {};
    attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[0].val.programmaticStreamSerializationAllowed = 1;
    attributes[1].id = cudaLaunchAttributeClusterDimension;
    attributes[1].val.clusterDim = {grid.cluster, 1, 1};
    const cudaLaunchConfig_t config{grid.blocks, dim3(grid.threads), static_cast<size_t>(grid.shared_bytes),
                                    current_stream(device), attributes, grid.cluster > 1 ? 2u : 1u};
    check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...), kAction);
  }

  int device, tokens;
};

}  // namespace kiln::fused
