/* Devices, contexts, domains, addresses and events; and the model's own settings and counts. */
#include "nic.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <sys/eventfd.h>
#include <sys/mman.h>

#undef ibv_query_port

enum { MISUSE_EXIT = 86 };

static struct device devices[] = {
    {.ibv.name = "mlx5_0", .lid = 7, .mtu = IBV_MTU_4096, .gid = {0xfe, 0x80, [15] = 7}},
    {.ibv.name = "mlx5_1", .ethernet = true, .mtu = IBV_MTU_1024,
     .gid = {[10] = 0xff, 0xff, 127, 0, 0, 1}},
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

int lock(void) { return pthread_mutex_lock(&mutex); }

void unlock(int *unused) {
    (void)unused;
    pthread_mutex_unlock(&mutex);
}

/* The note in the fabric's folder fails the test even if nobody minds this process's exit. */
void misuse(const char *format, ...) {
    char text[400], path[400];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    snprintf(path, sizeof path, "%s/misuse", getenv("MLX5_MODEL_FABRIC"));
    dprintf(open(path, O_WRONLY | O_CREAT | O_APPEND, 0666), "%s\n", text);
    dprintf(STDERR_FILENO, "misuse of the NIC: %s\n", text);
    _exit(MISUSE_EXIT);
}

void *zeroes(size_t size) {
    void *bytes = calloc(1, size ?: 1);
    if (!bytes)
        abort();
    return bytes;
}

void *pages(size_t size) {
    void *bytes = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes == MAP_FAILED)
        abort();
    return bytes;
}

void *refuse(int error) {
    errno = error;
    return NULL;
}

static bool listed(const char *variable, const char *feature) {
    const char *list = getenv(variable);
    return list && strstr(list, feature);
}

bool lacks(const char *feature) { return listed("MLX5_MODEL_LACKS", feature); }

bool breaks(const char *feature) { return listed("MLX5_MODEL_BREAKS", feature); }

static struct {
    const char *name;
    long value;
} counts[32];

static size_t place_of(const char *name) {
    size_t at = 0;
    while (counts[at].name && strcmp(counts[at].name, name))
        at++;
    return at;
}

void count(const char *name, long change) {
    size_t at = place_of(name);
    counts[at].name = name;
    counts[at].value += change;
}

EXPORT long mlx5_model_count(const char *name) {
    LOCKED;
    return counts[place_of(name)].value;
}

struct context *context_of(struct ibv_context *ibv) {
    return OUTER(ibv, struct context, verbs.context);
}

EXPORT struct ibv_device **ibv_get_device_list(int *number) {
    struct ibv_device **list = zeroes(3 * sizeof *list);
    list[0] = &devices[0].ibv;
    list[1] = &devices[1].ibv;
    if (number)
        *number = 2;
    return list;
}

EXPORT void ibv_free_device_list(struct ibv_device **list) { free(list); }

EXPORT const char *ibv_get_device_name(struct ibv_device *device) { return device->name; }

EXPORT const char *ibv_wc_status_str(enum ibv_wc_status status) {
    return status == IBV_WC_REM_INV_REQ_ERR ? "remote invalid request error"
           : status == IBV_WC_LOC_LEN_ERR   ? "local length error"
                                            : "another error";
}

EXPORT int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits) {
    (void)context;
    *limits = (struct ibv_device_attr){
        .vendor_id = 0x2c9,
        .max_qp = 1 << PAIR_BITS,
        .max_qp_wr = 32768,
        .max_sge = MAX_SEGMENTS,
        .max_cqe = (1 << 22) - 1,
        .max_qp_rd_atom = MAX_READS,
        .max_qp_init_rd_atom = MAX_READS,
        .atomic_cap = IBV_ATOMIC_HCA,
        .max_srq = 1 << 20,
        .max_srq_wr = 32767,
        .phys_port_cnt = 1,
    };
    return 0;
}

static int query_device_ex(struct ibv_context *context, const struct ibv_query_device_ex_input *in,
                           struct ibv_device_attr_ex *out, size_t size) {
    (void)in;
    struct ibv_device_attr_ex all = {.max_dm_size = lacks("memory") ? 0 : 128 << 10};
    if (!lacks("tags") && !context_of(context)->device->ethernet)
        all.tm_caps = (struct ibv_tm_caps){.max_rndv_hdr_size = 64, .max_num_tags = 127,
                                           .flags = IBV_TM_CAP_RC, .max_ops = 32768, .max_sge = 1};
    ibv_query_device(context, &all.orig_attr);
    memcpy(out, &all, MIN(size, sizeof all));
    return 0;
}

/* The exported symbol fills the struct only as far as its first version went. */
EXPORT int ibv_query_port(struct ibv_context *context, uint8_t number,
                          struct _compat_ibv_port_attr *out) {
    const struct device *device = context_of(context)->device;
    struct ibv_port_attr port = {
        .state = IBV_PORT_ACTIVE,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = device->mtu,
        .max_msg_sz = 1 << 30,
        .lid = device->lid,
        .link_layer = device->ethernet ? IBV_LINK_LAYER_ETHERNET : IBV_LINK_LAYER_INFINIBAND,
        .flags = device->ethernet ? IBV_QPF_GRH_REQUIRED : 0,
    };
    memcpy(out, &port, offsetof(struct ibv_port_attr, port_cap_flags2));
    return number == 1 ? 0 : EINVAL;
}

EXPORT struct ibv_context *ibv_open_device(struct ibv_device *device) {
    LOCKED;
    join_fabric();
    struct context *context = NEW(struct context);
    struct ibv_context *ibv = &context->verbs.context;
    context->device = OUTER(device, struct device, ibv);
    STAILQ_INIT(&context->events);
    context->verbs.sz = sizeof context->verbs;
    context->verbs.query_device_ex = query_device_ex;
    ibv->device = device;
    ibv->abi_compat = __VERBS_ABI_IS_EXTENDED;
    ibv->cmd_fd = -1;
    ibv->async_fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
    ibv->num_comp_vectors = 1;
    offer_memory(&context->verbs);
    offer_completions(&ibv->ops);
    offer_receives(&ibv->ops);
    offer_posting(&ibv->ops);
    count("contexts", 1);
    return ibv;
}

EXPORT int ibv_close_device(struct ibv_context *ibv) {
    LOCKED;
    struct context *context = context_of(ibv);
    RULE(!context->objects, "a context is closed with %d objects left", context->objects);
    for (struct event *event; (event = STAILQ_FIRST(&context->events)); free(event))
        STAILQ_REMOVE_HEAD(&context->events, link);
    close(ibv->async_fd);
    free(context);
    count("contexts", -1);
    return 0;
}

EXPORT struct ibv_pd *ibv_alloc_pd(struct ibv_context *context) {
    LOCKED;
    static uint32_t made;
    struct domain *domain = NEW(struct domain);
    domain->ibv = (struct ibv_pd){.context = context, .handle = ++made};
    context_of(context)->objects++;
    return context_of(context)->domain = &domain->ibv;
}

EXPORT int ibv_dealloc_pd(struct ibv_pd *pd) {
    LOCKED;
    struct domain *domain = OUTER(pd, struct domain, ibv);
    RULE(!domain->users, "a domain is freed with %d objects left", domain->users);
    context_of(pd->context)->objects--;
    free(domain);
    return 0;
}

void adopt(struct ibv_pd *pd, int change) { OUTER(pd, struct domain, ibv)->users += change; }

/* An event keeps its queue pair's number, and is void once that is destroyed. */
void raise_event(struct ibv_qp *qp, enum ibv_event_type type) {
    struct event *event = NEW(struct event);
    event->ibv = (struct ibv_async_event){.element.port_num = qp->qp_num, .event_type = type};
    STAILQ_INSERT_TAIL(&context_of(qp->context)->events, event, link);
    eventfd_write(qp->context->async_fd, 1);
}

EXPORT int ibv_get_async_event(struct ibv_context *ibv, struct ibv_async_event *out) {
    for (eventfd_t one; !eventfd_read(ibv->async_fd, &one);) {
        LOCKED;
        struct event *event = STAILQ_FIRST(&context_of(ibv)->events);
        STAILQ_REMOVE_HEAD(&context_of(ibv)->events, link);
        *out = event->ibv;
        free(event);
        struct pair *pair = find_pair(out->element.port_num);
        if (pair) {
            out->element.qp = &pair->ibv;
            pair->ibv.events_completed++;
            return 0;
        }
    }
    return -1;
}

EXPORT void ibv_ack_async_event(struct ibv_async_event *event) {
    LOCKED;
    event->element.qp->events_completed--;
}

struct handle {
    struct ibv_ah ibv;
    struct mlx5_wqe_av vector;
};

static const uint8_t mac[6] = {2, 0, 0, 0, 0, 1};

void check_path(const struct device *device, const struct ibv_ah_attr *path) {
    RULE(path->port_num == 1, "a path starts at port %d", path->port_num);
    RULE(device->ethernet ? path->is_global : path->dlid == device->lid,
         "a path lacks the peer's LID, or on RoCE its global header");
    RULE(!path->is_global || (!path->grh.sgid_index && !memcmp(&path->grh.dgid, device->gid, 16)),
         "a path has a GID that no port has");
}

void check_vector(const struct device *device, const struct mlx5_wqe_av *vector) {
    RULE(device->ethernet ? !memcmp(vector->rmac, mac, 6) && !memcmp(vector->rgid, device->gid, 16)
                                && vector->grh_gid_fl && vector->hop_limit
                          : be16toh(vector->rlid) == device->lid,
         "an address vector leads to no port");
}

static int unresolved;

EXPORT void mlx5_model_delay_resolution(int calls) {
    LOCKED;
    unresolved = calls;
}

bool resolves(void) { return unresolved <= 0 || !unresolved--; }

EXPORT struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *path) {
    LOCKED;
    const struct device *device = context_of(pd->context)->device;
    check_path(device, path);
    if (!resolves())
        return refuse(ETIMEDOUT);
    count("address handles", 1);
    struct handle *handle = NEW(struct handle);
    handle->ibv = (struct ibv_ah){.context = pd->context, .pd = pd};
    handle->vector.stat_rate_sl = device->ethernet ? path->sl << 1 : path->sl;
    handle->vector.rlid = htobe16(device->ethernet ? 0xc000 : path->dlid);
    if (path->is_global) {
        handle->vector.tclass = path->grh.traffic_class;
        handle->vector.hop_limit = path->grh.hop_limit;
        handle->vector.grh_gid_fl = htobe32((device->ethernet ? 2u : 1u) << 30);
        memcpy(handle->vector.rgid, &path->grh.dgid, 16);
    }
    if (device->ethernet)
        memcpy(handle->vector.rmac, mac, 6);
    adopt(pd, 1);
    return &handle->ibv;
}

EXPORT int ibv_destroy_ah(struct ibv_ah *ah) {
    LOCKED;
    adopt(ah->pd, -1);
    count("address handles", -1);
    free(ah);
    return 0;
}

const struct mlx5_wqe_av *vector_of(struct ibv_ah *ah) {
    return &OUTER(ah, struct handle, ibv)->vector;
}
