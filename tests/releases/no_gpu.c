/* A stand-in for the CUDA libraries, enough for ONNX Runtime's CUDA provider to load and run.
 *
 * Device memory is host memory and no kernel does anything, so every result is meaningless. What
 * is real is the provider's own host code: where it places nodes, and which kernels it chooses.
 * Each function that is not defined here is generated as one that returns success.
 */
#include <driver_types.h>
#include <stdlib.h>
#include <string.h>

enum { MAJOR = 8, PROCESSORS = 108, SHARED = 49152, SHARED_OPT_IN = 166912, ALIGNMENT = 256 };
static const size_t MEMORY = (size_t)80 << 30;
static int handle[64];

#define GIVES(name, type, value) \
  int name(type *out) { *out = value; return 0; }

GIVES(cudaGetDeviceCount, int, 1)
GIVES(cudaGetDevice, int, 0)
GIVES(cudaRuntimeGetVersion, int, CUDA_VERSION)
GIVES(cudaDriverGetVersion, int, CUDA_VERSION)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
GIVES(cudaStreamCreate, void *, handle)
GIVES(cudaStreamCreateWithFlags, void *, handle)
GIVES(cudaStreamCreateWithPriority, void *, handle)
GIVES(cudaEventCreate, void *, handle)
GIVES(cudaEventCreateWithFlags, void *, handle)
GIVES(cudaGraphInstantiate, void *, handle)
GIVES(cublasCreate_v2, void *, handle)
GIVES(cublasLtCreate, void *, handle)
GIVES(cudnnCreate, void *, handle)

/* Too old for cuDNN attention, which a stand-in could not plan. */
size_t cudnnGetVersion(void) { return 90000; }
const char *cudaGetErrorString(void) { return "no GPU"; }
const char *cudaGetErrorName(void) { return "no GPU"; }
void *__cudaRegisterFatBinary(void) { return handle; }
int cudaStreamEndCapture(void *stream, void **graph) { *graph = handle; return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = 0; return 0; }
int cudaMemGetInfo(size_t *free, size_t *total) { *free = *total = MEMORY; return 0; }

int cudaGetDeviceProperties(struct cudaDeviceProp *device) {
  *device = (struct cudaDeviceProp){
      .name = "no GPU", .major = MAJOR, .multiProcessorCount = PROCESSORS, .warpSize = 32,
      .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .regsPerBlock = 65536,
      .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {2147483647, 65535, 65535},
      .sharedMemPerBlock = SHARED, .sharedMemPerBlockOptin = SHARED_OPT_IN,
      .sharedMemPerMultiprocessor = SHARED_OPT_IN, .totalGlobalMem = MEMORY};
  return 0;
}
int cudaGetDeviceProperties_v2(struct cudaDeviceProp *device) {
  return cudaGetDeviceProperties(device);
}

int cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = MAJOR; break;
    case cudaDevAttrComputeCapabilityMinor: *value = 0; break;
    case cudaDevAttrMultiProcessorCount: *value = PROCESSORS; break;
    case cudaDevAttrWarpSize: *value = 32; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = SHARED; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = SHARED_OPT_IN; break;
    default: *value = 1024;
  }
  return 0;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *kernel) {
  *kernel = (struct cudaFuncAttributes){
      .ptxVersion = 10 * MAJOR, .binaryVersion = 10 * MAJOR, .maxThreadsPerBlock = 1024};
  return 0;
}

int cudaMalloc(void **address, size_t bytes) {
  size_t rounded = (bytes / ALIGNMENT + 1) * ALIGNMENT;
  *address = memset(aligned_alloc(ALIGNMENT, rounded), 0, rounded);
  return 0;
}
int cudaMallocHost(void **address, size_t bytes) { return cudaMalloc(address, bytes); }
int cudaHostAlloc(void **address, size_t bytes) { return cudaMalloc(address, bytes); }
int cudaFree(void *address) { free(address); return 0; }
int cudaFreeHost(void *address) { return cudaFree(address); }

int cudaMemcpy(void *to, const void *from, size_t bytes) { memmove(to, from, bytes); return 0; }
int cudaMemcpyAsync(void *to, const void *from, size_t bytes) { return cudaMemcpy(to, from, bytes); }
int cudaMemset(void *to, int value, size_t bytes) { memset(to, value, bytes); return 0; }
int cudaMemsetAsync(void *to, int value, size_t bytes) { return cudaMemset(to, value, bytes); }

/* The XQA kernel reads its shared memory size this way. */
int cudaMemcpyFromSymbol(void *to, const void *symbol, size_t bytes) {
  memset(to, 0, bytes);
  if (bytes == sizeof(int)) *(int *)to = 1024;
  return 0;
}
