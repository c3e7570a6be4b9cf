// A warp's arithmetic on one tile. Lane l holds heads l / 4 and l / 4 + 8.
#pragma once

#include <cmath>

#include "../common/ptx.cuh"
#include "operands.cuh"

namespace kiln::attention {

// 16 x 16 values as four 8 x 8 matrices: top left, bottom left, top right, bottom right.
struct Square {
  uint32_t part[4];
};

// Stays on its side of `wait_for_previous_grid`.
__device__ __forceinline__ uint4 load_vector(const void* pointer) {
  uint4 v;
  asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(pointer) : "memory");
  return v;
}

__device__ __forceinline__ Square load_square(uint32_t address) {
  Square s;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(s.part[0]), "=r"(s.part[1]), "=r"(s.part[2]), "=r"(s.part[3])
               : "r"(address)
               : "memory");
  return s;
}

// Each of the four is transposed where it stands.
__device__ __forceinline__ Square load_square_transposed(uint32_t address) {
  Square s;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(s.part[0]), "=r"(s.part[1]), "=r"(s.part[2]), "=r"(s.part[3])
               : "r"(address)
               : "memory");
  return s;
}

__device__ __forceinline__ void multiply_add(float4& sum, const Square& a, uint32_t b0, uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sum.x), "+f"(sum.y), "+f"(sum.z), "+f"(sum.w)
      : "r"(a.part[0]), "r"(a.part[1]), "r"(a.part[2]), "r"(a.part[3]), "r"(b0), "r"(b1));
}

__device__ __forceinline__ float power_of_2(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

__device__ __forceinline__ float reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

__device__ __forceinline__ uint32_t round_pair(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ void scale_heads(float4& sum, float upper, float lower) {
  sum.x *= upper, sum.y *= upper, sum.z *= lower, sum.w *= lower;
}

// Keeps a value in its register, where the compiler would work it out again at each use.
__device__ __forceinline__ int kept(int value) { return __shfl_sync(0xffffffff, value, threadIdx.x % 32); }

// Scores 16 rows of a tile over half of each line's columns. A dot product may take its columns in any order, so
// each lane takes eight in a row, of the query and of the keys alike.
struct Scorer {
  Square query[kRowLines][2];
  int offsets[kRowLines];
  int side, rows, lane;  // which half of the columns, and the first of the rows

  // Waits for the previous grid.
  __device__ __forceinline__ Scorer(const Call& call, int token, int warp, int lane)
      : side(warp % 2), rows(warp / 2 * 16), lane(lane) {
    const auto start = [&](const Query& from, int head) {
      const auto* data = from.data + token * from.token_stride + min(head, call.heads - 1) * from.head_stride;
      return reinterpret_cast<const uint4*>(data) + chunk();
    };
    const uint4* latent[2] = {start(call.latent, lane / 4), start(call.latent, lane / 4 + 8)};
    const uint4* rope[2] = {start(call.rope, lane / 4), start(call.rope, lane / 4 + 8)};
#pragma unroll
    for (int line = 0; line < kRowLines; ++line) offsets[line] = kept(rows * kRowBytes + chunk_offset(lane / 4, line, chunk()));
    wait_for_previous_grid();
#pragma unroll
    for (int line = 0; line < kRowLines; ++line) {
      const auto load = [&](int half) { return load_vector(line < kRowLines - 1 ? latent[half] + 8 * line : rope[half]); };
      const uint4 upper = load(0), lower = load(1);
      query[line][0] = {upper.x, lower.x, upper.y, lower.y};
      query[line][1] = {upper.z, lower.z, upper.w, lower.w};
    }
  }

  __device__ __forceinline__ int chunk() const { return 4 * side + lane % 4; }

  __device__ __forceinline__ void score(const uint8_t* tile, Scores& scores) const {
    float4 sums[2][2] = {};
#pragma unroll
    for (int line = 0; line < kRowLines; ++line) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 keys = *reinterpret_cast<const uint4*>(tile + 8 * half * kRowBytes + offsets[line]);
        multiply_add(sums[half][0], query[line][0], keys.x, keys.y);
        multiply_add(sums[half][1], query[line][1], keys.z, keys.w);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 a = sums[half][0], b = sums[half][1];
      const int row = Scores::place(lane / 4, rows + 8 * half + lane % 4 * 2);
      *reinterpret_cast<float2*>(&scores.halves[side][lane / 4][row]) = {a.x + b.x, a.y + b.y};
      *reinterpret_cast<float2*>(&scores.halves[side][lane / 4 + 8][row]) = {a.z + b.z, a.w + b.w};
    }
  }
};

// The running softmax of one head. Eight lanes share it, and take four rows of each tile.
struct Softmax {
  int head, row;
  float largest = kNoScore;

  __device__ __forceinline__ Softmax(int warp, int lane) : head(4 * warp + lane / 8), row(lane % 8 * 4) {}

  // `present` has a bit for each of the lane's rows.
  __device__ __forceinline__ void weigh(const Scores& scores, uint32_t present, float scale, Weighed& weighed) {
    const int place = Scores::place(head, row);
    const auto half = [&](int side) { return *reinterpret_cast<const float4*>(&scores.halves[side][head][place]); };
    const auto score = [&](int bit, float product) { return present & bit ? product * scale : -INFINITY; };
    const float4 a = half(0), b = half(1);
    const float4 own{score(1, a.x + b.x), score(2, a.y + b.y), score(4, a.z + b.z), score(8, a.w + b.w)};
    float top = fmaxf(fmaxf(fmaxf(own.x, own.y), fmaxf(own.z, own.w)), largest);
#pragma unroll
    for (int other = 1; other < 8; other *= 2) top = fmaxf(top, __shfl_xor_sync(0xffffffff, top, other));
    const auto pair = [&](float low, float high) { return round_pair(power_of_2(low - top), power_of_2(high - top)); };
    *reinterpret_cast<uint2*>(&weighed[head].weights[row]) = {pair(own.x, own.y), pair(own.z, own.w)};
    const float factor = power_of_2(largest - top);
    if (row == 0) weighed[head].scaling = {top, factor};
    largest = top;
  }
};

// A warp's strips of the result so far.
struct Sums {
  float4 strips[kWarpStrips] = {};
  float4 totals = {};  // a strip of a column of ones: the total is of the rounded weights, so that they still add up to 1
  float upper = kNoScore, lower = kNoScore;  // the largest scores of the lane's two heads
  int offsets[kWarpStrips / 2];

  __device__ __forceinline__ Sums(int warp, int lane) {
#pragma unroll
    for (int i = 0; i < kWarpStrips; i += 2)
      offsets[i / 2] = kept(chunk_offset(lane % 16, warp * kWarpStrips / 8 + i / 8, i % 8 + lane / 16));
  }

  __device__ __forceinline__ void add(uint32_t tile, const Weighed& weighed, int lane) {
    const float2 up = weighed[lane / 4].scaling, low = weighed[lane / 4 + 8].scaling;
    upper = up.x, lower = low.x;
    scale_heads(totals, up.y, low.y);
#pragma unroll
    for (float4& strip : strips) scale_heads(strip, up.y, low.y);
#pragma unroll
    for (int half = 0; half < kTileRows / 16; ++half) {
      const Square weights = load_square(shared_address(&weighed[lane % 16].weights[16 * half + lane / 16 * 8]));
      constexpr uint32_t kOnes = 0x3f803f80;
      multiply_add(totals, weights, kOnes, kOnes);
#pragma unroll
      for (int i = 0; i < kWarpStrips; i += 2) {
        const Square values = load_square_transposed(tile + 16 * half * kRowBytes + offsets[i / 2]);
        multiply_add(strips[i], weights, values.part[0], values.part[1]);
        multiply_add(strips[i + 1], weights, values.part[2], values.part[3]);
      }
    }
  }

  // The lane's entry of `Weights`.
  __device__ __forceinline__ float4 weights() const { return {upper, totals.x, lower, totals.z}; }
};

}  // namespace kiln::attention
