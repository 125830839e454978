/* The workloads' calls, on UCX. */
#include <ucp/api/ucp.h>

typedef ucs_status_ptr_t request_t;
static ucp_worker_h worker;
static ucp_ep_h endpoints[MAX_RANKS];
static const ucp_request_param_t plain;

static inline void succeed(ucs_status_t status) {
    if (status != UCS_OK) check(false, ucs_status_string(status));
}

static void open_library(void) {
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    ucp_worker_params_t single = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_SINGLE};
    ucp_context_h context;
    succeed(ucp_init(&params, NULL, &context));
    succeed(ucp_worker_create(context, &single, &worker));
}

static size_t copy_address(char *room) {
    ucp_worker_attr_t found = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
    succeed(ucp_worker_query(worker, &found));
    check(found.address_length <= MAX_ADDRESS, "fitting the address in");
    memcpy(room, found.address, found.address_length);
    return found.address_length;
}

static void connect_to(int peer, const char *address, size_t length) {
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (const void *)address};
    (void)length;
    succeed(ucp_ep_create(worker, &params, &endpoints[peer]));
}

static inline void progress(void) { ucp_worker_progress(worker); }

static inline request_t start_send(int peer, uint64_t tag, const char *buffer, size_t length) {
    return ucp_tag_send_nbx(endpoints[peer], buffer, length, tag, &plain);
}

static inline request_t start_receive(uint64_t tag, uint64_t mask, char *buffer, size_t length) {
    return ucp_tag_recv_nbx(worker, buffer, length, tag, mask, &plain);
}

/* It yields now and then, for the workloads that have more ranks than cores. */
static inline void finish(request_t request) {
    ucs_status_t status = UCS_PTR_STATUS(request);
    if (UCS_PTR_IS_PTR(request)) {
        for (unsigned spins = 1; (status = ucp_request_check_status(request)) == UCS_INPROGRESS; spins++) {
            progress();
            if (spins % 4096 == 0) sched_yield();
        }
        ucp_request_free(request);
    }
    succeed(status);
}
