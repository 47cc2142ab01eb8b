/* A stand-in CUDA driver, on top of the stand-in runtime. It has only the calls that the server makes itself. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>

enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201 };
extern int cudaGetDeviceCount(int *), cudaDriverGetVersion(int *), cudaDeviceGetAttribute(int *, int);
extern int cudaMemGetInfo(size_t *, size_t *), cudaMallocHost(void **, size_t), cudaFreeHost(void *);
extern int cudaMemcpy(void *, const void *, size_t, int), cudaMemset(void *, int, size_t);
extern int cudaStreamCreate(void **), cudaStreamSynchronize(void);
extern int new_event(long **), record_event(long *), wait_until(long), own_kernel(unsigned);

/* As the real driver does, it refuses a thread that has no context. */
static __thread void *context;
#define IN_CONTEXT(call) (context ? (call) : INVALID_CONTEXT)

int cuGetProcAddress_v2(const char *name, void **function) { return *function = dlsym(RTLD_DEFAULT, name), 0; }
int cuInit(void) { return cudaGetDeviceCount(&(int){0}); }
int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }
int cuDeviceGetName(char *name) { return strcpy(name, "Stand-in GPU"), 0; }
int cuDeviceGetAttribute(int *value, int attribute) { return cudaDeviceGetAttribute(value, attribute); }
int cuDevicePrimaryCtxRetain(void **primary) { return *primary = (void *)1, 0; }
int cuCtxSetCurrent(void *current) { return context = current, 0; }

int cuMemGetInfo(size_t *unused, size_t *total) { return IN_CONTEXT(cudaMemGetInfo(unused, total)); }
int cuMemHostAlloc(void **pointer, size_t size) { return IN_CONTEXT(cudaMallocHost(pointer, size)); }
int cuMemFreeHost(void *pointer) { return cudaFreeHost(pointer); }
int cuMemcpyAsync(void *to, const void *from, size_t size) { return IN_CONTEXT(cudaMemcpy(to, from, size, 0)); }
int cuMemsetD8Async(void *to, char value, size_t size) { return IN_CONTEXT(cudaMemset(to, value, size)); }

/* A module's first bytes are its handle, which is how the interpreter tells its kernels apart. */
int (*interpret)(long function, unsigned x, unsigned y, unsigned z, long **arguments);

int cuModuleLoadData(long *module, const long *image) { return *module = *image, IN_CONTEXT(0); }
int cuModuleGetFunction(long *function, long module) { return *function = module, 0; }
int cuFuncSetAttribute(void) { return 0; }

int cuLaunchKernel(long function, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned one, unsigned also_one,
                   unsigned shared, void *stream, long **arguments) {
    if (!x || !y || !z || y > 65535 || z > 65535 || threads > 1024 || !stream) return INVALID_VALUE;
    return IN_CONTEXT(interpret ? interpret(function, x, y, z, arguments) : own_kernel(x * y * z));
}

int cuStreamCreate(void **stream) { return IN_CONTEXT(cudaStreamCreate(stream)); }
int cuStreamSynchronize(void) { return IN_CONTEXT(cudaStreamSynchronize()); }
int cuEventCreate(long **event) { return IN_CONTEXT(new_event(event)); }
int cuEventRecord(long *event) { return IN_CONTEXT(record_event(event)); }
int cuEventSynchronize(long *event) { return IN_CONTEXT(wait_until(*event)); }
