// How a kernel may read, before its dependent-launch wait, what the kernels before it wrote.
//
// Letting the next grid start promises nothing about memory by itself. CUDA leaves that to fences, as its
// description of cudaTriggerProgrammaticLaunchCompletion says. So the writer fences before it lets the next grid
// start, each kernel between does the same, and the reader fences before it reads.
#pragma once

namespace kiln::moe {

// All that the thread has written or was handed is visible to a grid that it then lets start.
__device__ __forceinline__ void hand_on() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

// For a reader with nothing to hand on.
__device__ __forceinline__ void take_over() { asm volatile("fence.acquire.gpu;" ::: "memory"); }

}  // namespace kiln::moe
