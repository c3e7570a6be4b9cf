// The calls of CUDA's libraries that must answer something. All others only return success.
// Device memory is the host's, and no kernel runs.
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#undef cuGetProcAddress

enum { VERSION = 13000, LARGEST_COPY = 1 << 20, GRANULE = 2 << 20 };
static const size_t MEMORY = 143771ul << 20;
static const char NAME[] = "NVIDIA H200";

static void *handle(void) { return calloc(1, 64); }

// As on a real GPU, a child cannot use a driver that its parent had started.
static pid_t starter;
static int start(void) {
  if (!starter) starter = getpid();
  return starter == getpid() ? 0 : CUDA_ERROR_NOT_INITIALIZED;
}

// The runtime's numbers for these are the driver's.
static int attribute(int which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return 9;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock: case cudaDevAttrMaxBlockDimX: case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY: case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxRegistersPerBlock: case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 232448;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 233472;
    case cudaDevAttrReservedSharedMemoryPerBlock: return 1024;
    case cudaDevAttrL2CacheSize: return 60 << 20;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 3201000;
    case cudaDevAttrGlobalMemoryBusWidth: return 6016;
    case cudaDevAttrUnifiedAddressing: case cudaDevAttrCanMapHostMemory: case cudaDevAttrCooperativeLaunch:
    case cudaDevAttrClusterLaunch: case cudaDevAttrMemoryPoolsSupported: case cudaDevAttrHostRegisterSupported:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: return 1;
    default: return 0;
  }
}

static void *reserve(void *at, size_t size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0);
  return mmap(at, size, PROT_READ | PROT_WRITE, flags, -1, 0);
}

// A function of this library by the name that CUDA's headers give it, in its newest version.
static int look_up(const char *name, void **found, int *status) {
  Dl_info self;
  dladdr(look_up, &self);
  void *library = dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  char versioned[200];
  *found = NULL;
  for (int version = 4; version > 1 && !*found; version--) {
    snprintf(versioned, sizeof versioned, "%s_v%d", name, version);
    *found = dlsym(library, versioned);
  }
  if (!*found) *found = dlsym(library, name);
  if (status) *status = !*found;
  return 0;
}

// Declared apart from the headers' prototypes, so that each takes only the arguments that it reads.
#define CALL(name, ...) int hollow_##name(__VA_ARGS__) __asm__(#name); int hollow_##name(__VA_ARGS__)
#define GIVES(name, type, value) CALL(name, type *out) { *out = value; return 0; }
#define MAKES(name) GIVES(name, void *, handle())

// Devices and contexts.
static __thread int device;
static char context;
CALL(cuInit) { return start(); }
CALL(cudaGetDeviceCount, int *count) { *count = atoi(getenv("HOLLOW_GPUS")); return start(); }
CALL(cuDeviceGetCount, int *count) { return starter ? hollow_cudaGetDeviceCount(count) : CUDA_ERROR_NOT_INITIALIZED; }
CALL(cudaGetDevice, int *out) { *out = device; return start(); }
CALL(cudaSetDevice, int chosen) { device = chosen; return start(); }
CALL(cuDeviceGet, int *out, int ordinal) { *out = ordinal; return 0; }
CALL(cuDeviceGetName, char *out) { strcpy(out, NAME); return 0; }
CALL(cuDeviceGetAttribute, int *out, int which) { *out = attribute(which); return 0; }
CALL(cudaDeviceGetAttribute, int *out, int which) { *out = attribute(which); return start(); }
CALL(cuDevicePrimaryCtxGetState, int of, unsigned *flags, int *active) { *flags = 0; *active = starter && of == device; return 0; }
CALL(cudaDeviceGetStreamPriorityRange, int *least, int *most) { *least = 0; *most = -5; return 0; }
CALL(cudaGetDeviceProperties, struct cudaDeviceProp *out) {
  *out = (struct cudaDeviceProp){
      .major = 9, .totalGlobalMem = MEMORY, .unifiedAddressing = 1, .canMapHostMemory = 1,
      .cooperativeLaunch = 1, .clusterLaunch = 1,
      .multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount),
      .warpSize = attribute(cudaDevAttrWarpSize),
      .l2CacheSize = attribute(cudaDevAttrL2CacheSize),
      .maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock),
      .maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
      .maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor),
      .regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock),
      .regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor),
      .sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock),
      .sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
  };
  for (int axis = 0; axis < 3; axis++) {
    out->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    out->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  strcpy(out->name, NAME);
  return start();
}
GIVES(cuCtxGetCurrent, void *, starter ? &context : NULL)
GIVES(cuDevicePrimaryCtxRetain, void *, &context)
GIVES(cuCtxGetDevice, int, device)
GIVES(cuCtxGetDevice_v2, int, device)
GIVES(cuDriverGetVersion, int, VERSION)
GIVES(cudaDriverGetVersion, int, VERSION)
GIVES(cudaRuntimeGetVersion, int, VERSION)
GIVES(cudaDeviceCanAccessPeer, int, 1)
CALL(cuGetExportTable) { return CUDA_ERROR_NOT_SUPPORTED; }
CALL(cuGetProcAddress, const char *name, void **out) { return look_up(name, out, NULL); }
CALL(cuGetProcAddress_v2, const char *name, void **out, int v, long flags, int *status) { return look_up(name, out, status); }
CALL(cudaGetDriverEntryPoint, const char *name, void **out, long flags, int *status) { return look_up(name, out, status); }
CALL(cudaGetDriverEntryPointByVersion, const char *name, void **out, int v, long flags, int *status) { return look_up(name, out, status); }
CALL(cuGetErrorString, int error, const char **out) { *out = "the hollow GPU refused"; return 0; }
CALL(cuGetErrorName, int error, const char **out) { return hollow_cuGetErrorString(error, out); }
const char *cudaGetErrorString(cudaError_t error) { return "the hollow GPU refused"; }
const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

// Memory. A page costs nothing until it is written, so weights, which are never read, are not copied.
struct block { char *start; size_t size; };
static void *blocks;
static size_t used;
static int compare(const void *left, const void *right) {
  const struct block *a = left, *b = right;
  return a->start + a->size <= b->start ? -1 : b->start + b->size <= a->start;
}
static struct block *block_of(const void *address) {
  struct block **found = tfind(&(struct block){(char *)address, 1}, &blocks, compare);
  return found ? *found : NULL;
}
static void *allocate(size_t size) {
  struct block *block = malloc(sizeof *block);
  *block = (struct block){reserve(NULL, size + GRANULE), size + GRANULE};
  tsearch(block, &blocks, compare);
  return (void *)(((size_t)block->start + GRANULE - 1) / GRANULE * GRANULE);
}
static size_t release(void *address) {
  struct block *block = block_of(address);
  if (!block) return 0;
  tdelete(block, &blocks, compare);
  munmap(block->start, block->size);
  return block->size - GRANULE;
}
static int copy(void *to, const void *from, size_t size) {
  if (size <= LARGEST_COPY) memmove(to, from, size);
  return 0;
}
CALL(cudaMalloc, void **out, size_t size) { *out = allocate(size); used += size; return start(); }
CALL(cuMemAlloc_v2, void **out, size_t size) { return hollow_cudaMalloc(out, size); }
CALL(cudaMallocAsync, void **out, size_t size) { return hollow_cudaMalloc(out, size); }
CALL(cudaFree, void *address) { used -= release(address); return start(); }
CALL(cudaHostAlloc, void **out, size_t size) { *out = reserve(NULL, size); return start(); }
CALL(cudaMallocHost, void **out, size_t size) { return hollow_cudaHostAlloc(out, size); }
CALL(cudaHostGetDevicePointer, void **out, void *address) { *out = address; return 0; }
CALL(cudaMemGetInfo, size_t *free, size_t *total) { *free = MEMORY - used; *total = MEMORY; return start(); }
CALL(cuMemGetInfo_v2, size_t *free, size_t *total) { return hollow_cudaMemGetInfo(free, total); }
CALL(cudaMemcpy, void *to, const void *from, size_t size) { return copy(to, from, size); }
CALL(cudaMemcpyAsync, void *to, const void *from, size_t size) { return copy(to, from, size); }
CALL(cudaMemsetAsync, void *to, int byte, size_t size) { if (size <= LARGEST_COPY) memset(to, byte, size); return 0; }
CALL(cuPointerGetAttribute, void **out, int which, void *address) {
  if (which == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *out = address;
  return 0;
}
CALL(cudaPointerGetAttributes, struct cudaPointerAttributes *out, void *address) {
  enum cudaMemoryType type = block_of(address) ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
  *out = (struct cudaPointerAttributes){type, device, address, type == cudaMemoryTypeHost ? address : NULL};
  return 0;
}

// Mapped memory, for the cache that grows and for what ranks share. Each process has its own pages.
GIVES(cuMemGetAllocationGranularity, size_t, GRANULE)
CALL(cuMemAddressReserve, void **out, size_t size) { *out = allocate(size); return 0; }
CALL(cuMemCreate, size_t **out, size_t size) { *out = handle(); used += **out = size; return 0; }
CALL(cuMemRelease, size_t *size) { used -= *size; *size = 0; return 0; }
CALL(cuMemExportToShareableHandle, int *out, void *memory, int type) {
  if (type != CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) return CUDA_ERROR_NOT_PERMITTED;
  *out = memfd_create("hollow", 0);
  return 0;
}
MAKES(cuMemImportFromShareableHandle)
CALL(cudaIpcOpenMemHandle, void **out) { *out = allocate(1ul << 32); return 0; }

// Streams, events and graphs. While one stream is captured, all of that thread's are.
static __thread unsigned long long capture, captures;
static __thread void *graph;
MAKES(cudaStreamCreate) MAKES(cudaStreamCreateWithFlags) MAKES(cudaStreamCreateWithPriority) MAKES(cuStreamCreate)
MAKES(cudaEventCreate) MAKES(cudaEventCreateWithFlags) MAKES(cudaGraphInstantiate) MAKES(cudaGraphInstantiateWithFlags)
GIVES(cudaEventElapsedTime, float, 1)
CALL(cudaStreamBeginCapture) { capture = ++captures; graph = handle(); return 0; }
CALL(cudaStreamEndCapture, void *stream, void **out) { capture = 0; *out = graph; return 0; }
CALL(cudaStreamIsCapturing, void *stream, int *status) { *status = !!capture; return 0; }
CALL(cudaStreamGetCaptureInfo, void *stream, int *status, unsigned long long *id, void **out, void **nodes, void **edges, size_t *count) {
  if (id) *id = capture;
  if (out) *out = graph;
  if (count) *count = 0;
  return hollow_cudaStreamIsCapturing(stream, status);
}
CALL(cudaGraphGetNodes, void *of, void **nodes, size_t *count) { *count = 1; return 0; }
CALL(cudaLaunchHostFunc, void *stream, void (*function)(void *), void *data) { function(data); return 0; }

// Kernels.
MAKES(cuModuleLoadData) MAKES(cuModuleGetFunction) MAKES(cuLibraryLoadData) MAKES(cuLibraryLoadFromFile)
MAKES(cuLibraryGetKernel) MAKES(cuLibraryEnumerateKernels) MAKES(cuKernelGetFunction) MAKES(cudaGetKernel)
GIVES(cuLibraryGetKernelCount, unsigned, 1)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int, 1)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 1)
GIVES(cudaOccupancyMaxActiveClusters, int, 16)
GIVES(cuOccupancyMaxActiveClusters, int, 16)
CALL(cudaGetSymbolAddress, void **out) { *out = allocate(GRANULE); return 0; }
CALL(cuFuncGetAttribute, int *out, int which) { *out = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0; return 0; }
CALL(cudaFuncGetAttributes, struct cudaFuncAttributes *out) {
  *out = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90};
  return 0;
}
void **__cudaRegisterFatBinary(void *code) { return handle(); }

// cuBLAS and NCCL.
MAKES(cublasCreate_v2) MAKES(cublasLtCreate) MAKES(ncclCommInitRank) MAKES(ncclCommInitRankConfig)
GIVES(ncclGetVersion, int, 23007)
CALL(ncclCommGetAsyncError, void *communicator, int *error) { *error = 0; return 0; }
CALL(ncclMemAlloc, void **out, size_t size) { return hollow_cudaMalloc(out, size); }
CALL(cublasLtMatmulAlgoGetHeuristic, void *lt, void *op, void *a, void *b, void *c, void *d, void *wish, int most, void *out, int *count) {
  *count = 1;
  return 0;
}

// NVML. Its other calls say that they are not supported.
CALL(nvmlInitWithFlags) { return 0; }
CALL(nvmlInit) { return 0; }
CALL(nvmlInit_v2) { return 0; }
CALL(nvmlShutdown) { return 0; }
const char *nvmlErrorString(int error) { return cudaGetErrorString(error); }
GIVES(nvmlDeviceGetCount_v2, int, atoi(getenv("HOLLOW_GPUS")))
GIVES(nvmlSystemGetCudaDriverVersion_v2, int, VERSION)
CALL(nvmlSystemGetDriverVersion, char *out) { strcpy(out, "580.65.06"); return 0; }
CALL(nvmlDeviceGetHandleByIndex_v2, size_t index, size_t *out) { *out = (unsigned)index + 1; return 0; }
CALL(nvmlDeviceGetName, void *of, char *out) { return hollow_cuDeviceGetName(out); }
CALL(nvmlDeviceGetUUID, size_t of, char *out) { sprintf(out, "GPU-%08zx-0000-0000-0000-000000000000", of); return 0; }
CALL(nvmlDeviceGetCudaComputeCapability, void *of, int *major, int *minor) { *major = 9; *minor = 0; return 0; }
CALL(nvmlDeviceGetMemoryInfo, void *of, size_t *out) { out[0] = MEMORY; out[1] = MEMORY - used; out[2] = used; return 0; }
CALL(nvmlDeviceGetP2PStatus, void *of, void *to, int kind, int *status) { *status = 0; return 0; }
CALL(nvmlDeviceGetHandleByPciBusId_v2, const char *bus, size_t *out) { *out = device + 1; return 0; }
CALL(nvmlDeviceGetGpuFabricInfoV) { return 0; }
