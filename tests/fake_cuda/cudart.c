/* A stand-in CUDA 13 runtime: device memory is host memory, copies are real, and kernels do nothing.
   Tests read `counters`. Every function that is not here returns success.

   FAKE_CUDA_SM         the compute capability (default 90)
   FAKE_CUDA_NO_DEVICE  makes it find no GPU
   FAKE_CUDA_LOST       a file whose existence makes every wait fail, as on a GPU that fell off the bus
   FAKE_CUDA_GIB        a GPU of real size: memory is reserved but reads as zeros, and large copies move no data
   FAKE_CUDA_TRACE      a file that gets a line for each allocation, copy, kernel and wait
   FAKE_CUDA_RUN_US     how long a run of the model keeps the device busy, which waits then really wait for
   FAKE_CUDA_IDLE       a file that gets the microseconds for which the device was idle before each such run */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { HOST_TO_DEVICE = 1, DEVICE_TO_HOST = 2, DEVICE_TO_DEVICE = 3 };
enum { OUT_OF_MEMORY = 2, NO_DEVICE = 100, NO_KERNEL_IMAGE = 209, LAUNCH_FAILURE = 719 };
enum { PAGE = 4096, LARGE_COPY = 256 << 10, MAX_KERNELS = 200000 };

typedef struct { unsigned x, y, z; } dim3;
typedef struct { dim3 grid, block; size_t shared; void *stream; } Launch;

struct {
    long to_device, to_host, on_device; /* bytes copied */
    long live, peak;                    /* bytes of device memory */
    long launches, synchronizations;
    long allocations, graph_launches, captures;
} counters;

static FILE *trace_file, *idle_file;
#define TRACE(...) (void)(trace_file && (fprintf(trace_file, __VA_ARGS__), fflush(trace_file)))

__attribute__((constructor)) void open_trace(void) {
    if (getenv("FAKE_CUDA_TRACE")) trace_file = fopen(getenv("FAKE_CUDA_TRACE"), "a");
    if (getenv("FAKE_CUDA_IDLE")) idle_file = fopen(getenv("FAKE_CUDA_IDLE"), "a");
}

static long next_handle = 0x100;
static int new_handle(void **handle) { return *handle = (void *)next_handle++, 0; }
static long setting(const char *name, long otherwise) { return getenv(name) ? atol(getenv(name)) : otherwise; }
static int capability(void) { return setting("FAKE_CUDA_SM", 90); }
static long total_bytes(void) { return setting("FAKE_CUDA_GIB", 8) << 30; }
static int is_real_size(void) { return getenv("FAKE_CUDA_GIB") != NULL; }
static int is_lost(void) { return getenv("FAKE_CUDA_LOST") && !access(getenv("FAKE_CUDA_LOST"), F_OK); }
static int is_only_counted(size_t size) { return size > LARGE_COPY && is_real_size(); }

static int most_shared_bytes(void) { return capability() == 90 ? 232448 : capability() == 80 ? 166912 : 101376; }

/* The device: roughly an H100. */

int cudaGetDeviceCount(int *count) { return *count = 1, getenv("FAKE_CUDA_NO_DEVICE") ? NO_DEVICE : 0; }
int cudaGetDevice(int *device) { return *device = 0; }
int cudaDriverGetVersion(int *version) { return *version = 13000, 0; }
int cudaRuntimeGetVersion(int *version) { return *version = 13000, 0; }
int cudaMemGetInfo(size_t *unused, size_t *total) { return *total = total_bytes(), *unused = *total - counters.live, 0; }
const char *cudaGetErrorString(int error) { return error == NO_DEVICE ? "no CUDA-capable device" : "stand-in error"; }
const char *cudaGetErrorName(int error) { return cudaGetErrorString(error); }

#define SET(type, base, offset, value) (*(type *)((base) + (offset)) = (value))

int cudaGetDeviceProperties(char *properties) {
    memset(properties, 0, 1008);
    strcpy(properties, "Stand-in GPU");
    SET(long, properties, 288, total_bytes()); /* totalGlobalMem */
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
    SET(int, properties, 668, 1);        /* cooperativeLaunch, which decides the TopK kernel */
    SET(long, properties, 672, 232448);  /* sharedMemPerBlockOptin */
    return 0;
}

int cudaDeviceGetAttribute(int *value, int attribute) {
    const int values[256] = {
        [1] = 1024, [5] = 2147483647, [8] = 49152, [10] = 32, [16] = 132, [39] = 2048,
        [75] = capability() / 10, [76] = capability() % 10, [81] = 233472, [95] = 1, [97] = most_shared_bytes(),
    };
    return *value = attribute < 256 ? values[attribute] : 0, 0;
}

/* Memory. */

int cudaMallocHost(void **pointer, size_t size) { return posix_memalign(pointer, 256, size + 1) ? OUT_OF_MEMORY : 0; }
int cudaHostAlloc(void **pointer, size_t size) { return cudaMallocHost(pointer, size); }
int cudaFreeHost(void *pointer) { return free(pointer), 0; }

/* Device memory has a range of addresses to itself. The page before an allocation holds its size. */
#define FIRST_ADDRESS ((char *)0x100000000000)
static char *next_address = FIRST_ADDRESS;
static int is_on_device(const char *pointer) { return pointer >= FIRST_ADDRESS && pointer < next_address; }

int cudaMalloc(void **pointer, size_t size) {
    if (counters.live + size > total_bytes()) return TRACE("out-of-memory %zu\n", size), OUT_OF_MEMORY;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
    char *region = mmap(next_address, PAGE + size, PROT_READ | PROT_WRITE, flags, -1, 0);
    next_address += (size / PAGE + 3) * PAGE;
    if (region == MAP_FAILED) return OUT_OF_MEMORY;
    *pointer = region + PAGE;
    if (!is_real_size()) memset(*pointer, 0xff, size); /* NaN in every float type, as fresh device memory may be */
    counters.allocations++;
    counters.live += *(size_t *)region = size;
    if (counters.live > counters.peak) counters.peak = counters.live;
    return TRACE("malloc %zu\n", size), 0;
}

int cudaFree(char *pointer) {
    if (!pointer) return 0;
    size_t size = *(size_t *)(pointer - PAGE);
    return counters.live -= size, TRACE("free %zu\n", size), munmap(pointer - PAGE, PAGE + size);
}

int cudaMemcpy(void *to, const void *from, size_t size, int kind) {
    if (!kind) kind = !is_on_device(to) ? DEVICE_TO_HOST : is_on_device(from) ? DEVICE_TO_DEVICE : HOST_TO_DEVICE;
    *(kind == HOST_TO_DEVICE ? &counters.to_device : kind == DEVICE_TO_DEVICE ? &counters.on_device : &counters.to_host) += size;
    TRACE("%s %zu\n", kind == HOST_TO_DEVICE ? "to-device" : kind == DEVICE_TO_DEVICE ? "on-device" : "to-host", size);
    if (is_real_size() && kind == DEVICE_TO_HOST) return memset(to, 0, size), 0;
    return memmove(to, from, is_only_counted(size) ? 0 : size), 0;
}

int cudaMemcpyAsync(void *to, const void *from, size_t size, int kind) { return cudaMemcpy(to, from, size, kind); }

int cudaMemcpy2DAsync(char *to, size_t to_pitch, char *from, size_t from_pitch, size_t width, size_t rows, int kind) {
    while (rows--) cudaMemcpy(to + rows * to_pitch, from + rows * from_pitch, width, kind);
    return 0;
}

int cudaMemcpyFromSymbol(void *to, void *symbol, size_t size) {
    memset(to, 0, size);
    if (size == sizeof(int)) *(int *)to = 80000; /* the XQA kernels ask how much shared memory they need */
    return (void)symbol, 0;
}

int cudaMemset(void *to, int value, size_t size) { return memset(to, value, is_only_counted(size) ? 0 : size), 0; }
int cudaMemsetAsync(void *to, int value, size_t size) { return cudaMemset(to, value, size); }

/* Time. A run starts with a graph, or with one of our kernels or the runtime's that writes a layer's keys and values. It is whole once the
   host waits or records an event, and the next is queued behind it. */

static long busy_until;
static int is_queueing;

static long microseconds(void) {
    struct timespec now;
    return clock_gettime(CLOCK_MONOTONIC, &now), now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static void start_run(void) {
    if (!idle_file || is_queueing) return;
    long now = microseconds(), start = now > busy_until ? now : busy_until;
    fprintf(idle_file, "%ld\n", start - busy_until), fflush(idle_file);
    busy_until = start + setting("FAKE_CUDA_RUN_US", 0), is_queueing = 1;
}

int wait_until(long time) {
    long left = time - microseconds();
    if (left > 0) usleep(left);
    return counters.synchronizations++, TRACE("wait\n"), is_lost() ? LAUNCH_FAILURE : 0;
}

static int wait_for_run(void) { return is_queueing = 0, wait_until(busy_until); }
int new_event(long **event) { return *event = calloc(1, sizeof(long)), 0; }
int record_event(long *event) { return is_queueing = 0, *event = busy_until, 0; }

/* Kernels. */

static struct { const void *function; const char *name; } kernels[MAX_KERNELS];
static const void *cache_writers[MAX_KERNELS];
static int num_kernels, num_cache_writers;
static __thread Launch pushed;
static __thread int last_error;

int cudaGetLastError(void) {
    int error = last_error;
    return last_error = 0, error;
}

void **__cudaRegisterFatBinary(void) { return calloc(1, 64); }
int __cudaGetKernel(const void **kernel, const void *function) { return *kernel = function, 0; }

void __cudaRegisterFunction(void **module, const void *function, char *on_device, const char *name) {
    if (strstr(name, "ReshapeAndCache")) cache_writers[num_cache_writers++] = function;
    kernels[num_kernels].function = function, kernels[num_kernels++].name = name;
}

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
    return pushed = (Launch){grid, block, shared, stream}, 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
    return *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *stream = pushed.stream, 0;
}

int cudaLaunchKernel(const void *function, dim3 grid) {
    if (capability() / 10 == 10) return last_error = NO_KERNEL_IMAGE; /* the wheel has no code for a B200 */
    int at = 0;
    while (trace_file && at < num_kernels && kernels[at].function != function) at++;
    for (int index = 0; index < num_cache_writers; index++)
        if (cache_writers[index] == function) start_run();
    counters.launches++;
    return TRACE("kernel %u %s\n", grid.x * grid.y * grid.z, at < num_kernels ? kernels[at].name : "unknown"), 0;
}

int own_kernel(unsigned blocks) { return start_run(), counters.launches++, TRACE("kernel %u own\n", blocks), 0; }
int __cudaLaunchKernel(const void *function, dim3 grid) { return cudaLaunchKernel(function, grid); }
int cudaLaunchCooperativeKernel(const void *function, dim3 grid) { return cudaLaunchKernel(function, grid); }
int cudaLaunchKernelExC(const Launch *launch, const void *function) { return cudaLaunchKernel(function, launch->grid); }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { return *blocks = 2, 0; }

int cudaFuncGetAttributes(char *attributes) {
    memset(attributes, 0, 56);
    SET(int, attributes, 24, 1024);         /* maxThreadsPerBlock */
    SET(int, attributes, 32, capability()); /* ptxVersion */
    SET(int, attributes, 36, capability()); /* binaryVersion */
    return 0;
}

/* Graphs. */

static int is_capturing;

int cudaStreamBeginCapture(void) { return is_capturing = 1, counters.captures++, TRACE("capture\n"), 0; }
int cudaStreamEndCapture(void *stream, void **graph) { return (void)stream, is_capturing = 0, new_handle(graph); }
int cudaGraphInstantiate(void **runnable) { return new_handle(runnable); }
int cudaGraphLaunch(void) { return start_run(), counters.graph_launches++, TRACE("graph\n"), 0; }

/* Streams and events. */

int cudaStreamCreate(void **stream) { return new_handle(stream); }
int cudaStreamCreateWithFlags(void **stream) { return new_handle(stream); }
int cudaStreamCreateWithPriority(void **stream) { return new_handle(stream); }
int cudaEventCreate(void **event) { return new_handle(event); }
int cudaEventCreateWithFlags(void **event) { return new_handle(event); }
int cudaStreamIsCapturing(void *stream, int *capturing) { return (void)stream, *capturing = is_capturing, 0; }
int cudaEventElapsedTime(float *milliseconds) { return *milliseconds = 1, 0; }
int cudaStreamSynchronize(void) { return wait_for_run(); }
int cudaDeviceSynchronize(void) { return wait_for_run(); }
int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) { return (void)stream, function(data), 0; }
