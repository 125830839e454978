/* The workloads' calls, on Memlane's C API. */
#include <memlane.h>

typedef memlane_request_t request_t;
static memlane_worker_t *worker;
static memlane_endpoint_t endpoints[MAX_RANKS];

static inline void succeed(memlane_status_t status) {
    if (status < 0) check(false, memlane_last_error());
}

static void open_library(void) {
    memlane_context_t *context;
    succeed(memlane_context_create(NULL, &context));
    succeed(memlane_worker_create(context, NULL, &worker));
}

static size_t copy_address(char *room) {
    const void *address;
    size_t length;
    succeed(memlane_worker_address(worker, &address, &length));
    check(length <= MAX_ADDRESS, "fitting the address in");
    memcpy(room, address, length);
    return length;
}

static void connect_to(int peer, const char *address, size_t length) { succeed(memlane_connect(worker, address, length, &endpoints[peer])); }

static inline void progress(void) { succeed(memlane_worker_progress(worker)); }

static inline request_t start_send(int peer, uint64_t tag, const char *buffer, size_t length) {
    request_t request;
    succeed(memlane_send(worker, endpoints[peer], tag, buffer, length, NULL, &request));
    return request;
}

static inline request_t start_receive(uint64_t tag, uint64_t mask, char *buffer, size_t length) {
    request_t request;
    succeed(memlane_receive(worker, MEMLANE_ANY_SOURCE, tag, mask, buffer, length, NULL, &request));
    return request;
}

static inline void finish(request_t request) {
    if (request != MEMLANE_REQUEST_DONE) succeed(memlane_request_wait(worker, request, MEMLANE_FOREVER, NULL));
}
