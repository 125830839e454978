/* What the cases share. They run on UCX too, which checks what they expect. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), exit(1)))
#define EQUAL(found, wanted) equal((long long)(found), (long long)(wanted), __FILE__, __LINE__)
#define OK(status) EQUAL(status, UCS_OK)
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define UNTIL(condition) \
    while (!(condition)) progress()

static void equal(long long found, long long wanted, const char *file, int line) {
    if (found != wanted) fprintf(stderr, "%s:%d: %lld, not %lld\n", file, line, found, wanted), exit(1);
}

/* Two workers of one context, each with an endpoint for the other. */
static ucp_context_h context;
static ucp_worker_h workers[2];
static ucp_ep_h to[2];
static const ucp_request_param_t plain;
static const size_t lengths[] = {0, 1, 8, 1000, 20000, 300001, 3 << 20};
static int slots_made, slots_ended;

struct slot {
    int mark, calls;
};

static void make_slot(void *slot) { ((struct slot *)slot)->mark = 77, __sync_fetch_and_add(&slots_made, 1); }
static void end_slot(void *slot) { EQUAL(((struct slot *)slot)->mark, 77), slots_ended++; }

static void progress(void) {
    for (int side = 0; side < 2; side++)
        if (workers[side]) ucp_worker_progress(workers[side]);
}

static ucs_status_t finish(ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request)) return UCS_PTR_STATUS(request);
    ucs_status_t status;
    UNTIL((status = ucp_request_check_status(request)) != UCS_INPROGRESS);
    ucp_request_free(request);
    return status;
}

static char byte_at(size_t offset, int seed) { return (char)(offset * 7 + offset / 251 + seed); }

static char *pattern(size_t length, int seed) {
    char *bytes = malloc(length + 1);
    for (size_t i = 0; i < length; i++) bytes[i] = byte_at(i, seed);
    return bytes;
}

static bool has_pattern(const void *bytes, size_t length, int seed) {
    for (size_t i = 0; i < length; i++)
        if (((const char *)bytes)[i] != byte_at(i, seed)) return false;
    return true;
}

static void open_context(void) {
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE | UCP_PARAM_FIELD_REQUEST_INIT | UCP_PARAM_FIELD_REQUEST_CLEANUP,
        .features = UCP_FEATURE_TAG | UCP_FEATURE_AM | UCP_FEATURE_STREAM | UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64 | UCP_FEATURE_WAKEUP,
        .request_size = sizeof(struct slot), .request_init = make_slot, .request_cleanup = end_slot};
    OK(ucp_init(&params, NULL, &context));
}

static ucp_worker_h open_worker(ucs_thread_mode_t mode) {
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE | UCP_WORKER_PARAM_FIELD_CLIENT_ID, .thread_mode = mode, .client_id = 42};
    ucp_worker_h worker;
    OK(ucp_worker_create(context, &params, &worker));
    return worker;
}

static ucp_ep_h connect_to(ucp_worker_h from, ucp_worker_h other) {
    ucp_address_t *address;
    size_t length;
    ucp_ep_h endpoint;
    OK(ucp_worker_get_address(other, &address, &length));
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    OK(ucp_ep_create(from, &params, &endpoint));
    ucp_worker_release_address(other, address);
    return endpoint;
}

static void open_pair(ucs_thread_mode_t mode) {
    open_context();
    for (int side = 0; side < 2; side++) workers[side] = open_worker(mode);
    for (int side = 0; side < 2; side++) to[side] = connect_to(workers[side], workers[!side]);
}

static void close_all(void) {
    for (int side = 0; side < 2; side++)
        if (to[side]) OK(finish(ucp_ep_close_nbx(to[side], &plain)));
    for (int side = 0; side < 2; side++)
        if (workers[side]) ucp_worker_destroy(workers[side]);
    ucp_cleanup(context);
    EQUAL(slots_ended, slots_made);
}

/* Sends a tagged message, and receives it on a worker. */
static void pass(ucp_ep_h from, ucp_worker_h receiver, size_t length) {
    char *out = pattern(length, 5), *in = malloc(length + 1);
    void *receive = ucp_tag_recv_nbx(receiver, in, length, 99, -1, &plain);
    OK(finish(ucp_tag_send_nbx(from, out, length, 99, &plain)));
    OK(finish(receive));
    CHECK(has_pattern(in, length, 5));
    free(out), free(in);
}

static void note_error(void *status, ucp_ep_h endpoint, ucs_status_t cause) { (void)endpoint, *(ucs_status_t *)status = cause; }
