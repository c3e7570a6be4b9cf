// Tensor maps, from which `load_box` copies.
#pragma once

#include "../common/tensor_map.h"

namespace kiln::fused {

// Sizes are in elements and strides in bytes, innermost first. What lies outside reads as zero. Bytes are FP8 vectors of
// 128, which a copy lays out as wgmma wants them.
template <class T>
CUtensorMap box_map(T* first, const cuuint64_t (&sizes)[3], const cuuint64_t (&strides)[2], const cuuint32_t (&box)[3]) {
  static_assert(sizeof(T) == 1 || sizeof(T) == 4);
  const cuuint32_t dense[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status = tensor_map_encoder()(
      &map, sizeof(T) == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_FLOAT32, 3, first, sizes, strides, box,
      dense, CU_TENSOR_MAP_INTERLEAVE_NONE, sizeof(T) == 1 ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
      CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  STD_TORCH_CHECK(status == CUDA_SUCCESS, "the driver refused a tensor map, with error ", static_cast<int>(status));
  return map;
}

}  // namespace kiln::fused
