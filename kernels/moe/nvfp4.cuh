// Reads NVFP4 weights as vLLM repacks them for Marlin, and multiplies them on the tensor cores.
//
// A tile is 16 inputs by 64 outputs: 512 bytes of weights and 64 of scales. Lane l of a warp owns 16 of the
// weight bytes, at 16 l, and needs 8 of the scale bytes, at 8 (l / 4). Word j of its weights is exactly its
// share of a 16 x 16 matrix operand for outputs 16 j to 16 j + 15, if the weights are the wide operand.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

#include "../common/ptx.cuh"

namespace kiln::moe {

constexpr int kTileInputs = 16;
constexpr int kTileOutputs = 64;
constexpr int kTileWeightBytes = 512;
constexpr int kTileScaleBytes = 64;

// Takes the mask's bits from `a` and the others from `b`. Left to itself the compiler spends two instructions.
__device__ __forceinline__ uint32_t select_bits(uint32_t mask, uint32_t a, uint32_t b) {
  uint32_t selected;
  asm("lop3.b32 %0, %1, %2, %3, 0xE2;" : "=r"(selected) : "r"(a), "r"(mask), "r"(b));
  return selected;
}

__device__ __forceinline__ __nv_bfloat162 as_pair(uint32_t bits) {
  return reinterpret_cast<const __nv_bfloat162&>(bits);
}

// Left shifts, as factors. Where the compiler cannot see them, it has to spare the logic unit and multiply.
struct Shifts {
  uint32_t by_2 = 1 << 2, by_4 = 1 << 4, by_8 = 1 << 8;
};

// Four stored scales serve two words. These pick the bytes of the even word and of the odd one.
constexpr uint32_t kEvenScales = 0x4240, kOddScales = 0x4341;

// A word's pair of scales, for its outputs l / 4 and l / 4 + 8, times 2^7. A stored byte is an unsigned E5M3 that is
// zero or at least 2. Zero comes out as 2^-15, whose product with any weight rounds to zero.
__device__ __forceinline__ uint32_t decode_scale_pair(uint32_t four, uint32_t pick, Shifts shifts = {}) {
  return __byte_perm(four, 0, pick) * shifts.by_4 + 0x38003800;
}

// From 8 stored scales to one pair for each word.
__device__ __forceinline__ uint4 decode_scales(uint2 bytes) {
  return {decode_scale_pair(bytes.x, kEvenScales), decode_scale_pair(bytes.x, kOddScales),
          decode_scale_pair(bytes.y, kEvenScales), decode_scale_pair(bytes.y, kOddScales)};
}

// Eight scaled weights, exact, times 2^-119; vLLM has folded 2^119 into the global scale.
//
// An E2M1 is a BF16 (times 2^-126) once its sign is at bit 15 and its other three bits are at 8 to 6. The two
// nibbles of a byte can be pulled apart that far together, which takes 11 integer instructions a word. Only 7
// need the logic unit, which runs at half rate and would otherwise be slower than an H200's memory.
__device__ __forceinline__ void decode_weights(uint32_t word, uint32_t scales, uint32_t (&operand)[4],
                                               Shifts shifts = {}) {
  constexpr uint32_t kSigns = 0x88008800, kValue = 0x81C081C0;
  const uint32_t low = select_bits(kSigns, word * shifts.by_8, word * shifts.by_2);
  const uint32_t high = select_bits(kSigns, word, word >> 6);
  const auto scaled = [](uint32_t bits, __nv_bfloat162 scale) {
    const __nv_bfloat162 product = __hmul2(as_pair(bits & kValue), scale);
    return reinterpret_cast<const uint32_t&>(product);
  };
  operand[0] = scaled(low * shifts.by_4, __low2bfloat162(as_pair(scales)));
  operand[1] = scaled(high * shifts.by_4, __high2bfloat162(as_pair(scales)));
  operand[2] = scaled(low, __low2bfloat162(as_pair(scales)));
  operand[3] = scaled(high, __high2bfloat162(as_pair(scales)));
}

// The activations of 8 tokens for two tiles. Lane l gives the address of token l % 8, input 8 (l / 8).
__device__ __forceinline__ void load_inputs(uint32_t (&inputs)[4], uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(inputs[0]), "=r"(inputs[1]), "=r"(inputs[2]), "=r"(inputs[3])
               : "r"(address)
               : "memory");
}

}  // namespace kiln::moe
