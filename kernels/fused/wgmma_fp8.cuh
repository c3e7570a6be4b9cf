// d[64 x Columns] = a[64 x 32] b[Columns x 32]^T, plus d if `add`, with E4M3 operands in shared memory.
// Lane l of warp w holds, in d[4 j + i], row 16 w + l / 4 + 8 (i / 2) and column 8 j + 2 (l % 4) + i % 2.
#pragma once

#include <cstdint>

namespace kiln::fused {

// The instruction names every register.
#define KILN_NAMES_32 "%3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18"
#define KILN_NAMES_64 KILN_NAMES_32 ", %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34"
#define KILN_NAMES_128 \
  KILN_NAMES_64 ", %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50" \
                ", %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65, %66"

#define KILN_FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define KILN_SIXTEEN(i) KILN_FOUR(i), KILN_FOUR(i + 4), KILN_FOUR(i + 8), KILN_FOUR(i + 12)
#define KILN_SUMS_32 KILN_SIXTEEN(0)
#define KILN_SUMS_64 KILN_SUMS_32, KILN_SIXTEEN(16)
#define KILN_SUMS_128 KILN_SUMS_64, KILN_SIXTEEN(32), KILN_SIXTEEN(48)

// The inputs are listed as outputs only so that they are %0 to %2 at every width.
#define KILN_WGMMA(columns)                                                                                  \
  __device__ __forceinline__ void wgmma_fp8(float (&d)[columns / 2], uint64_t a, uint64_t b, uint32_t add) { \
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0;\n"                                                   \
                 "wgmma.mma_async.sync.aligned.m64n" #columns "k32.f32.e4m3.e4m3 {"                          \
                 KILN_NAMES_##columns "}, %0, %1, p, 1, 1; }"                                                \
                 : "+l"(a), "+l"(b), "+r"(add), KILN_SUMS_##columns);                                        \
  }

KILN_WGMMA(32)
KILN_WGMMA(64)
KILN_WGMMA(128)

}  // namespace kiln::fused
