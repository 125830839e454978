/* Memory on the GPU of whichever vendor's library is there. */
#pragma once
#include <dlfcn.h>

#include "check.h"

static void *cuda, *hip;

#define CALL(library, name, types, ...) OK(((int(*) types)dlsym(library, name))(__VA_ARGS__))

static inline void open_device(int index) {
    void *context;
    if ((hip = dlopen("libamdhip64.so.6", RTLD_NOW))) return CALL(hip, "hipSetDevice", (int), index);
    CHECK(cuda = dlopen("libcuda.so.1", RTLD_NOW));
    CALL(cuda, "cuInit", (unsigned), 0);
    CALL(cuda, "cuDevicePrimaryCtxRetain", (void **, int), &context, index);
    CALL(cuda, "cuCtxSetCurrent", (void *), context);
}

static inline char *device_pattern(size_t length, int seed) {
    char *device, *host = pattern(length, seed);
    CALL(hip ? hip : cuda, hip ? "hipMalloc" : "cuMemAlloc_v2", (char **, size_t), &device, length);
    CALL(hip ? hip : cuda, hip ? "hipMemcpyHtoD" : "cuMemcpyHtoD_v2", (char *, char *, size_t), device, host, length);
    if (hip) CALL(hip, "hipStreamSynchronize", (void *), NULL);
    else CALL(cuda, "cuStreamSynchronize", (void *), NULL);
    free(host);
    return device;
}

static inline bool device_has_pattern(char *device, size_t length, int seed) {
    char *host = malloc(length);
    CALL(hip ? hip : cuda, hip ? "hipMemcpyDtoH" : "cuMemcpyDtoH_v2", (char *, char *, size_t), host, device, length);
    bool has = has_pattern(host, length, seed);
    free(host);
    return has;
}

static inline void device_free(char *device) { CALL(hip ? hip : cuda, hip ? "hipFree" : "cuMemFree_v2", (char *), device); }
