/* The calls of steps.c, on Memlane. */
#include <memlane.h>

typedef memlane_request_t request_t;
static memlane_worker_t *workers[2];
static memlane_endpoint_t endpoints[2];

static inline memlane_status_t succeed(memlane_status_t status) {
    if (status < 0) fail(memlane_last_error());
    return status;
}

static void on_active(memlane_worker_t *worker, const memlane_active_message_t *message, void *argument) {
    (void)worker, (void)argument;
    memcpy(incoming, message->data, 8);
    has_arrived = true;
}

static void on_received(memlane_worker_t *worker, const memlane_completion_t *completion, void *argument) {
    (void)worker, (void)argument;
    has_arrived = succeed(completion->status) == MEMLANE_OK;
}

static void open_library(void) {
    memlane_context_t *context;
    succeed(memlane_context_create(NULL, &context));
    for (int i = 0; i < 2; i++) {
        succeed(memlane_worker_create(context, NULL, &workers[i]));
        succeed(memlane_active_set_handler(workers[i], HANDLER, on_active, NULL));
    }
    for (int i = 0; i < 2; i++) {
        const void *address;
        size_t length;
        succeed(memlane_worker_address(workers[!i], &address, &length));
        succeed(memlane_connect(workers[i], address, length, &endpoints[i]));
    }
}

static inline unsigned progress(int side) { return succeed(memlane_worker_progress(workers[side])); }

static inline request_t start_send(int side) {
    request_t request;
    succeed(memlane_send(workers[side], endpoints[side], TAG, outgoing, bytes, NULL, &request));
    return request;
}

static inline request_t start_active(int side) {
    request_t request;
    succeed(memlane_active_send(workers[side], endpoints[side], HANDLER, NULL, 0, outgoing, bytes, NULL, &request));
    return request;
}

static inline request_t start_receive(int side, uint64_t tag, void *room, size_t length) {
    request_t request;
    succeed(memlane_receive(workers[side], MEMLANE_ANY_SOURCE, tag, MEMLANE_EXACT_TAG, room, length, NULL, &request));
    return request;
}

static inline void start_receive_with_callback(int side) {
    succeed(memlane_receive_with_callback(workers[side], MEMLANE_ANY_SOURCE, TAG, MEMLANE_EXACT_TAG, incoming, bytes, NULL, on_received, NULL, NULL));
}

static inline bool has_ended(int side, request_t request) {
    return request == MEMLANE_REQUEST_DONE || succeed(memlane_request_test(workers[side], request, NULL)) == MEMLANE_OK;
}
