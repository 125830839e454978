/* The calls of steps.c, on UCX. */
#include <ucp/api/ucp.h>

typedef ucs_status_ptr_t request_t;
static ucp_worker_h workers[2];
static ucp_ep_h endpoints[2];
static const ucp_request_param_t plain;

static inline void succeed(ucs_status_t status) {
    if (status != UCS_OK) fail(ucs_status_string(status));
}

static inline request_t started(request_t request) {
    if (UCS_PTR_IS_ERR(request)) succeed(UCS_PTR_STATUS(request));
    return request;
}

static ucs_status_t on_active(void *argument, const void *header, size_t header_length, void *data, size_t length, const ucp_am_recv_param_t *param) {
    (void)argument, (void)header, (void)header_length, (void)length, (void)param;
    memcpy(incoming, data, 8);
    has_arrived = true;
    return UCS_OK;
}

static void on_received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *argument) {
    (void)info, (void)argument;
    succeed(status);
    ucp_request_free(request);
    has_arrived = true;
}

static void open_library(void) {
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG | UCP_FEATURE_AM};
    ucp_worker_params_t single = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = UCS_THREAD_MODE_SINGLE};
    ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB, .id = HANDLER, .cb = on_active};
    ucp_context_h context;
    succeed(ucp_init(&params, NULL, &context));
    for (int i = 0; i < 2; i++) {
        succeed(ucp_worker_create(context, &single, &workers[i]));
        succeed(ucp_worker_set_am_recv_handler(workers[i], &handler));
    }
    for (int i = 0; i < 2; i++) {
        ucp_worker_attr_t found = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
        succeed(ucp_worker_query(workers[!i], &found));
        ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = found.address};
        succeed(ucp_ep_create(workers[i], &to, &endpoints[i]));
    }
}

static inline unsigned progress(int side) { return ucp_worker_progress(workers[side]); }

static inline request_t start_send(int side) { return started(ucp_tag_send_nbx(endpoints[side], outgoing, bytes, TAG, &plain)); }

static inline request_t start_active(int side) {
    return started(ucp_am_send_nbx(endpoints[side], HANDLER, NULL, 0, outgoing, bytes, &plain));
}

static inline request_t start_receive(int side, uint64_t tag, void *room, size_t length) {
    return started(ucp_tag_recv_nbx(workers[side], room, length, tag, UINT64_MAX, &plain));
}

static inline void start_receive_with_callback(int side) {
    static const ucp_request_param_t called = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FLAG_NO_IMM_CMPL, .cb.recv = on_received};
    started(ucp_tag_recv_nbx(workers[side], incoming, bytes, TAG, UINT64_MAX, &called));
}

static inline bool has_ended(int side, request_t request) {
    (void)side;
    if (!request) return true;
    ucs_status_t status = ucp_request_check_status(request);
    if (status == UCS_INPROGRESS) return false;
    succeed(status);
    ucp_request_free(request);
    return true;
}
