// GLM-5.2's sizes, and the arithmetic that several of these kernels share.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include <cstdint>

#include "../common/ptx.cuh"

namespace kiln::fused {

using bf16 = __nv_bfloat16;

constexpr int kHidden = 6144, kQueryRank = 2048, kLatent = 512, kNope = 192, kRope = 64;
constexpr int kIndexHeads = 32, kIndexDim = 128, kSelected = 2048;
constexpr int kMaxTokens = 64, kMaxPromptTokens = 32768;
constexpr uint32_t kAllLanes = 0xffffffff;

// A page of the indexer's cache holds its keys in FP8, and then a float32 scale for each.
constexpr int kPageKeys = 64, kPageKeyBytes = kPageKeys * kIndexDim;

// An array whose first dimension has a stride of its own.
template <class T>
struct Rows {
  T* first;
  int64_t stride;

  __device__ T* operator[](int64_t row) const { return first + row * stride; }
};

// Consecutive BF16 values, moved as one.
template <int Count>
struct alignas(2 * Count) Packed {
  bf16 each[Count];

  __device__ static Packed at(const bf16* address) { return *reinterpret_cast<const Packed*>(address); }
  __device__ void store(bf16* address) const { *reinterpret_cast<Packed*>(address) = *this; }
  __device__ float operator[](int i) const { return __bfloat162float(each[i]); }

  __device__ float squares() const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < Count; ++i) sum = fmaf((*this)[i], (*this)[i], sum);
    return sum;
  }

  __device__ Packed scaled(float factor, const Packed& weights) const {
    Packed result;
#pragma unroll
    for (int i = 0; i < Count; ++i) result.each[i] = (*this)[i] * factor * weights[i];
    return result;
  }
};

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

// Over this lane and those before it.
__device__ __forceinline__ uint32_t warp_running_sum(uint32_t value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const uint32_t before = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x % 32 >= distance) value += before;
  }
  return value;
}

// Once in a kernel.
template <int Threads>
__device__ __forceinline__ float block_sum(float value) {
  __shared__ float of_warp[Threads / 32];
  value = warp_sum(value);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  float sum = 0;
#pragma unroll
  for (int warp = 0; warp < Threads / 32; ++warp) sum += of_warp[warp];
  return sum;
}

// Unsigned numbers in the order of the floats.
__device__ __forceinline__ uint32_t ordered(float value) {
  const uint32_t bits = __float_as_uint(value);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

__device__ __forceinline__ float from_ordered(uint32_t key) { return __uint_as_float(key >> 31 ? key << 1 >> 1 : ~key); }

// RoPE's turn of one pair of neighbours. A position's row of the table is its cosines, then its sines.
struct Turn {
  bf16 cosine, sine;

  __device__ static Turn of(const bf16* row, int pair) { return {row[pair], row[kRope / 2 + pair]}; }

  __device__ float2 operator()(float first, float second) const {
    const float c = cosine, s = sine;
    return {first * c - second * s, second * c + first * s};
  }

  __device__ Packed<2> operator()(Packed<2> pair) const {
    const float2 turned = (*this)(pair[0], pair[1]);
    return {{turned.x, turned.y}};
  }
};

// Stores one of the indexer's vectors in FP8, and returns its scale, a power of two. Lane l holds pair l of the half
// that RoPE turns, and pair l of the other.
__device__ __forceinline__ float store_quantized(uint8_t* vector, float2 front, float2 back) {
  const float own = fmaxf(fmaxf(fabsf(front.x), fabsf(front.y)), fmaxf(fabsf(back.x), fabsf(back.y)));
  const float largest = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(fmaxf(own, 1e-4f))));
  // The least power of two that brings it within 448, which is 1.75 times 2^8.
  const uint32_t exponent = ((__float_as_uint(largest) + 0x1FFFFF) >> 23) - 8;
  const float inverse = __uint_as_float((254 - exponent) << 23);
  const auto pairs = reinterpret_cast<__nv_fp8x2_storage_t*>(vector) + threadIdx.x % 32;
  pairs[0] = __nv_cvt_float2_to_fp8x2({front.x * inverse, front.y * inverse}, __NV_SATFINITE, __NV_E4M3);
  pairs[32] = __nv_cvt_float2_to_fp8x2({back.x * inverse, back.y * inverse}, __NV_SATFINITE, __NV_E4M3);
  return __uint_as_float(exponent << 23);
}

}  // namespace kiln::fused
