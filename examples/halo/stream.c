#include "stream.h"

#include <dlfcn.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

void *stream;
static void *library;
static bool is_hip;

static void *function(const char *name) {
    void *found = dlsym(library, name);
    if (!found) die(name, "the GPU library lacks it");
    return found;
}

/* Calls a function whose parameters have these types, and which returns zero for success. */
#define CALL(name, types, ...)                                                   \
    do {                                                                         \
        if (((int(*) types)function(name))(__VA_ARGS__)) die(name, "it failed"); \
    } while (0)

void stream_open(const char *memory, int local_rank) {
    static const char *const HIP[] = {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"};
    int devices = 0;
    if (strcmp(memory, "host") == 0) return;
    is_hip = strcmp(memory, "rocm") == 0;
    if (strcmp(memory, "cuda") == 0) library = dlopen("libcuda.so.1", RTLD_NOW);
    for (int i = 0; is_hip && !library && i < 3; i++) library = dlopen(HIP[i], RTLD_NOW);
    if (!library) die(memory, "no GPU library for this memory can be loaded");

    CALL(is_hip ? "hipInit" : "cuInit", (unsigned), 0);
    CALL(is_hip ? "hipGetDeviceCount" : "cuDeviceGetCount", (int *), &devices);
    if (devices == 0) die(memory, "there is no device");
    if (is_hip) {
        CALL("hipSetDevice", (int), local_rank % devices);
    } else {
        void *context;
        CALL("cuDevicePrimaryCtxRetain", (void **, int), &context, local_rank % devices);
        CALL("cuCtxSetCurrent", (void *), context);
    }
    CALL(is_hip ? "hipStreamCreateWithFlags" : "cuStreamCreate", (void **, unsigned), &stream, 1 /* non-blocking */);
}

void *allocate_device(size_t bytes) {
    void *memory;
    if (!library) return allocate_pinned(bytes);
    CALL(is_hip ? "hipMalloc" : "cuMemAlloc_v2", (void **, size_t), &memory, bytes);
    return memory;
}

void free_device(void *memory) {
    if (library) CALL(is_hip ? "hipFree" : "cuMemFree_v2", (void *), memory);
    else free(memory);
}

void *allocate_pinned(size_t bytes) {
    void *memory = library ? NULL : malloc(bytes);
    if (library) CALL(is_hip ? "hipHostMalloc" : "cuMemHostAlloc", (void **, size_t, unsigned), &memory, bytes, 0);
    if (!memory) die("allocating", "out of memory");
    return memory;
}

typedef struct {
    void (*kernel)(void *);
    void *argument;
} launch_t;

static void run_launch(void *in_stream, int status, void *pending) {
    launch_t *launch = pending;
    (void)in_stream;
    if (status == 0) launch->kernel(launch->argument);
    free(launch);
}

void stream_launch(void (*kernel)(void *), void *argument) {
    if (!library) {
        kernel(argument);
        return;
    }
    launch_t *launch = malloc(sizeof *launch);
    if (!launch) die("launching", "out of memory");
    *launch = (launch_t){kernel, argument};
    CALL(is_hip ? "hipStreamAddCallback" : "cuStreamAddCallback",
         (void *, void (*)(void *, int, void *), void *, unsigned), stream, run_launch, launch, 0);
}

void stream_copy(void *to, const void *from, size_t bytes) {
    if (is_hip) CALL("hipMemcpyAsync", (void *, const void *, size_t, int, void *), to, from, bytes, 4 /* any */, stream);
    else if (library) CALL("cuMemcpyAsync", (void *, const void *, size_t, void *), to, from, bytes, stream);
    else memcpy(to, from, bytes);
}

void stream_synchronize(void) {
    if (library) CALL(is_hip ? "hipStreamSynchronize" : "cuStreamSynchronize", (void *), stream);
}
