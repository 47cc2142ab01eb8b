/* A stand-in CUDA 13 runtime: device memory is host memory, copies are real, and kernels do nothing.
   FAKE_CUDA_SM sets the compute capability (default 90). FAKE_CUDA_NO_DEVICE makes it find no GPU.
   Tests read `counters`. Every function that is not here returns success. */
#include <malloc.h>
#include <stdlib.h>
#include <string.h>

enum { HOST_TO_DEVICE = 1, DEVICE_TO_HOST = 2, DEVICE_TO_DEVICE = 3 };
enum { OUT_OF_MEMORY = 2, NO_DEVICE = 100 };

struct {
    long to_device, to_host, on_device; /* bytes copied */
    long live, peak;                    /* bytes of device memory */
    long launches, synchronizations;
    long allocations, graph_launches;
} counters;

static long next_handle = 0x100;
static int new_handle(void **handle) { return *handle = (void *)next_handle++, 0; }
static int capability(void) { return getenv("FAKE_CUDA_SM") ? atoi(getenv("FAKE_CUDA_SM")) : 90; }

/* The device: roughly an H100. */

int cudaGetDeviceCount(int *count) { return *count = 1, getenv("FAKE_CUDA_NO_DEVICE") ? NO_DEVICE : 0; }
int cudaGetDevice(int *device) { return *device = 0; }
int cudaDriverGetVersion(int *version) { return *version = 13000, 0; }
int cudaRuntimeGetVersion(int *version) { return *version = 13000, 0; }
int cudaMemGetInfo(size_t *unused, size_t *total) { return *unused = *total = 8L << 30, 0; }
const char *cudaGetErrorString(int error) { return error == NO_DEVICE ? "no CUDA-capable device" : "stand-in error"; }
const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }

#define SET(type, base, offset, value) (*(type *)((base) + (offset)) = (value))

int cudaGetDeviceProperties(char *properties) {
    memset(properties, 0, 1008);
    strcpy(properties, "Stand-in GPU");
    SET(long, properties, 288, 8L << 30); /* totalGlobalMem */
    SET(long, properties, 296, 49152);    /* sharedMemPerBlock */
    SET(int, properties, 304, 65536);     /* regsPerBlock */
    SET(int, properties, 308, 32);        /* warpSize */
    int extents[] = {1024, 1024, 1024, 64, 2147483647, 65535, 65535};
    memcpy(properties + 320, extents, sizeof extents); /* maxThreadsPerBlock, maxThreadsDim, maxGridSize */
    SET(int, properties, 360, capability() / 10);
    SET(int, properties, 364, capability() % 10);
    SET(int, properties, 384, 132);      /* multiProcessorCount */
    SET(int, properties, 596, 50 << 20); /* l2CacheSize */
    SET(int, properties, 604, 2048);     /* maxThreadsPerMultiProcessor */
    SET(long, properties, 624, 233472);  /* sharedMemPerMultiprocessor */
    SET(long, properties, 672, 232448);  /* sharedMemPerBlockOptin */
    return 0;
}

int cudaDeviceGetAttribute(int *value, int attribute) {
    const int values[256] = {
        [1] = 1024, [5] = 2147483647, [8] = 49152, [10] = 32, [16] = 132, [39] = 2048,
        [75] = capability() / 10, [76] = capability() % 10, [81] = 233472, [97] = 232448,
    };
    return *value = attribute < 256 ? values[attribute] : 0, 0;
}

/* Memory. */

int cudaMallocHost(void **pointer, size_t size) { return posix_memalign(pointer, 256, size + 1) ? OUT_OF_MEMORY : 0; }
int cudaHostAlloc(void **pointer, size_t size) { return cudaMallocHost(pointer, size); }
int cudaFreeHost(void *pointer) { return free(pointer), 0; }

int cudaMalloc(void **pointer, size_t size) {
    if (counters.live + size > 8L << 30 || cudaMallocHost(pointer, size)) return OUT_OF_MEMORY;
    memset(*pointer, 0xff, size); /* NaN in every float type, as fresh device memory may be */
    counters.allocations++;
    counters.live += malloc_usable_size(*pointer);
    if (counters.live > counters.peak) counters.peak = counters.live;
    return 0;
}

int cudaFree(void *pointer) {
    counters.live -= malloc_usable_size(pointer);
    return cudaFreeHost(pointer);
}

int cudaMemcpy(void *to, const void *from, size_t size, int kind) {
    *(kind == HOST_TO_DEVICE ? &counters.to_device : kind == DEVICE_TO_DEVICE ? &counters.on_device : &counters.to_host) += size;
    return memmove(to, from, size), 0;
}

int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind) { return cudaMemcpy(to, from, size, kind); }

int cudaMemcpy2DAsync(char *to, size_t to_pitch, char *from, size_t from_pitch, size_t width, size_t rows, int kind) {
    while (rows--) cudaMemcpy(to + rows * to_pitch, from + rows * from_pitch, width, kind);
    return 0;
}

int cudaMemcpyFromSymbol(void *to, void *symbol, size_t size) { return (void)symbol, memset(to, 0, size), 0; }
int cudaMemset(void *to, int value, size_t size) { return memset(to, value, size), 0; }
int cudaMemsetAsync(void *to, int value, size_t size) { return cudaMemset(to, value, size); }

/* Kernels. */

void **__cudaRegisterFatBinary(void) { return calloc(1, 64); }
int __cudaGetKernel(const void **kernel, const void *function) { return *kernel = function, 0; }
int __cudaLaunchKernel(void) { return counters.launches++, 0; }
int cudaLaunchKernel(void) { return counters.launches++, 0; }
int cudaLaunchKernelExC(void) { return counters.launches++, 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { return *blocks = 2, 0; }

int cudaFuncGetAttributes(char *attributes) {
    memset(attributes, 0, 56);
    SET(int, attributes, 24, 1024);         /* maxThreadsPerBlock */
    SET(int, attributes, 32, capability()); /* ptxVersion */
    SET(int, attributes, 36, capability()); /* binaryVersion */
    return 0;
}

/* Graphs. */

int cudaStreamEndCapture(void *stream, void **graph) { return (void)stream, new_handle(graph); }
int cudaGraphInstantiate(void **runnable) { return new_handle(runnable); }
int cudaGraphLaunch(void) { return counters.graph_launches++, 0; }

/* Streams and events. */

int cudaStreamCreate(void **stream) { return new_handle(stream); }
int cudaStreamCreateWithFlags(void **stream) { return new_handle(stream); }
int cudaStreamCreateWithPriority(void **stream) { return new_handle(stream); }
int cudaEventCreate(void **event) { return new_handle(event); }
int cudaEventCreateWithFlags(void **event) { return new_handle(event); }
int cudaStreamIsCapturing(void *stream, int *capturing) { return (void)stream, *capturing = 0; }
int cudaStreamSynchronize(void) { return counters.synchronizations++, 0; }
int cudaDeviceSynchronize(void) { return counters.synchronizations++, 0; }
int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) { return (void)stream, function(data), 0; }
