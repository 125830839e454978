/* The workloads' calls, on the libfabric provider that FI_PROVIDER names. They are the calls that
 * Open MPI makes. */
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_tagged.h>

/* An operation's context. A send that was injected has none. */
typedef struct request {
    struct fi_context2 context;
    bool is_done;
    struct request *next_free;
} *request_t;

static struct fid_ep *endpoint;
static struct fid_av *vector;
static struct fid_cq *queue;
static size_t inject_size;
static fi_addr_t peers[MAX_RANKS];
static request_t free_requests;

static inline void succeed(ssize_t status) {
    if (status < 0) check(false, fi_strerror((int)-status));
}

static void open_library(void) {
    struct fi_info *hints = fi_allocinfo(), *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    hints->caps = FI_TAGGED;
    hints->mode = FI_CONTEXT | FI_CONTEXT2;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->domain_attr->cq_data_size = 4;
    succeed(fi_getinfo(FI_VERSION(1, 9), NULL, NULL, 0, hints, &info));
    inject_size = info->tx_attr->inject_size;
    succeed(fi_fabric(info->fabric_attr, &fabric, NULL));
    succeed(fi_domain(fabric, info, &domain, NULL));
    succeed(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &vector, NULL));
    succeed(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED}, &queue, NULL));
    succeed(fi_endpoint(domain, info, &endpoint, NULL));
    succeed(fi_ep_bind(endpoint, &vector->fid, 0));
    succeed(fi_ep_bind(endpoint, &queue->fid, FI_SEND | FI_RECV));
    succeed(fi_enable(endpoint));
}

static size_t copy_address(char *room) {
    size_t length = MAX_ADDRESS;
    succeed(fi_getname(&endpoint->fid, room, &length));
    return length;
}

static void connect_to(int peer, const char *address, size_t length) {
    check(length > 0 && fi_av_insert(vector, address, 1, &peers[peer], 0, NULL) == 1, "fi_av_insert");
}

static inline void progress(void) {
    struct fi_cq_tagged_entry entries[16];
    ssize_t count = fi_cq_read(queue, entries, 16);
    if (count != -FI_EAGAIN) succeed(count);
    for (ssize_t i = 0; i < count; i++) ((request_t)entries[i].op_context)->is_done = true;
}

static inline request_t new_request(void) {
    request_t request = free_requests ? free_requests : calloc(1, sizeof *request);
    check(request, "calloc");
    free_requests = request->next_free;
    request->is_done = false;
    return request;
}

static inline request_t start_send(int peer, uint64_t tag, const char *buffer, size_t length) {
    request_t request = length > inject_size ? new_request() : NULL;
    for (;; progress()) {
        ssize_t status = request ? fi_tsenddata(endpoint, buffer, length, NULL, rank, peers[peer], tag, request)
                                 : fi_tinjectdata(endpoint, buffer, length, rank, peers[peer], tag);
        if (status != -FI_EAGAIN) return succeed(status), request;
    }
}

static inline request_t start_receive(uint64_t tag, uint64_t mask, char *buffer, size_t length) {
    request_t request = new_request();
    succeed(fi_trecv(endpoint, buffer, length, NULL, FI_ADDR_UNSPEC, tag, ~mask, request));
    return request;
}

static inline void finish(request_t request) {
    if (!request) return;
    while (!request->is_done) progress();
    request->next_free = free_requests;
    free_requests = request;
}
