/* The firmware commands that make a tag-matching queue with multi-packet receives, and its pairs.
 * In Linux's description of them, each byte of a struct stands for one bit. */
#include "nic.h"

#include <sys/mman.h>

typedef uint8_t u8;
#define BIT(n) (1ul << (n))
#define BIT_ULL BIT
#define DECLARE_FLEX_ARRAY(type, name) type name[0]
#include <linux/mlx5/mlx5_ifc.h>

#define BITS(type) struct mlx5_ifc_##type##_bits
#define PLACE(type, field) offsetof(BITS(type), field), sizeof(((BITS(type) *)0)->field)
#define GET(type, field) get(in, PLACE(type, field))
#define SET(type, field, value) set(out, PLACE(type, field), value)
#define PAIR(field) GET(create_qp_in, qpc.field)
#define PATH(field) PAIR(primary_address_path.field)
#define QUEUE(field) GET(create_xrq_in, xrq_context.field)
#define SIZES(name) \
    RULE(inlen == sizeof(BITS(name##_in)) / 8 && outlen == sizeof(BITS(name##_out)) / 8, \
         "the command " #name " has %zu bytes, and its answer %zu", inlen, outlen)

static uint64_t get(const uint8_t *bytes, size_t offset, size_t width) {
    uint64_t value = 0;
    for (size_t bit = offset; bit < offset + width; bit++)
        value = value << 1 | (bytes[bit / 8] >> (7 - bit % 8) & 1);
    return value;
}

static void set(uint8_t *bytes, size_t offset, size_t width, uint64_t value) {
    for (size_t bit = offset + width; bit-- > offset; value >>= 1)
        bytes[bit / 8] |= (value & 1) << (7 - bit % 8);
}

/* Everything that commands name by a number. */
struct mlx5dv_devx_obj {
    union {
        struct mlx5dv_devx_umem memory;
        struct mlx5dv_devx_uar doorbell;
    };
    LIST_ENTRY(mlx5dv_devx_obj) link;
    enum kind { MEMORY, DOORBELL, TAG_QUEUE, TAG_PAIR } kind;
    struct ibv_context *context;
    uint32_t number;
    int users;
    uint8_t *bytes;
    size_t length;
    struct receives *queue;
    struct completions *completions;
    struct pair *pair;
    struct mlx5dv_devx_obj *uses[4];
};
typedef struct mlx5dv_devx_obj object;

static LIST_HEAD(, mlx5dv_devx_obj) objects;

static object *new_object(struct ibv_context *context, enum kind kind) {
    static uint32_t made = 0x30;
    object *new = NEW(object);
    *new = (object){.kind = kind, .context = context, .number = ++made};
    LIST_INSERT_HEAD(&objects, new, link);
    context_of(context)->objects++;
    return new;
}

static object *use(object *user, enum kind kind, uint32_t number) {
    object *found, **place = user->uses;
    LIST_FOREACH(found, &objects, link)
        if (found->kind == kind && found->number == number && found->context == user->context)
            break;
    RULE(found, "a command names the object %#x, which is not one of kind %d", number, kind);
    while (*place)
        place++;
    found->users++;
    return *place = found;
}

static void *use_memory(object *user, uint32_t number, uint64_t offset, size_t length) {
    object *memory = use(user, MEMORY, number);
    RULE(offset + length <= memory->length && offset % 8 == 0,
         "a ring or a record does not lie in its registered memory");
    return memory->bytes + offset;
}

EXPORT int mlx5dv_devx_obj_destroy(object *old) {
    LOCKED;
    RULE(!old->users, "an object of kind %d is destroyed while it is in use", old->kind);
    if (old->kind == TAG_PAIR) {
        free_pair(old->pair);
    } else if (old->kind == TAG_QUEUE) {
        old->completions->users--;
        adopt(old->queue->ibv.pd, -1);
        free(old->queue->tags);
        free(old->queue);
    } else if (old->kind == DOORBELL) {
        munmap(old->bytes, PAGE);
    }
    for (size_t at = 0; at < 4 && old->uses[at]; at++)
        old->uses[at]->users--;
    context_of(old->context)->objects--;
    LIST_REMOVE(old, link);
    free(old);
    return 0;
}

EXPORT struct mlx5dv_devx_umem *mlx5dv_devx_umem_reg(struct ibv_context *context, void *address,
                                                     size_t length, uint32_t access) {
    (void)access;
    LOCKED;
    RULE((uintptr_t)address % PAGE == 0, "a ring does not start a page");
    object *memory = new_object(context, MEMORY);
    memory->bytes = address;
    memory->length = length;
    memory->memory.umem_id = memory->number;
    return &memory->memory;
}

EXPORT int mlx5dv_devx_umem_dereg(struct mlx5dv_devx_umem *memory) {
    return mlx5dv_devx_obj_destroy((object *)memory);
}

EXPORT struct mlx5dv_devx_uar *mlx5dv_devx_alloc_uar(struct ibv_context *context, uint32_t kind) {
    LOCKED;
    if (kind == MLX5DV_UAR_ALLOC_TYPE_BF && lacks("blueflame"))
        return refuse(EOPNOTSUPP);
    object *page = new_object(context, DOORBELL);
    page->bytes = pages(PAGE);
    page->doorbell = (struct mlx5dv_devx_uar){.reg_addr = page->bytes + PAGE / 2,
                                              .base_addr = page->bytes, .page_id = page->number};
    return &page->doorbell;
}

EXPORT void mlx5dv_devx_free_uar(struct mlx5dv_devx_uar *page) {
    mlx5dv_devx_obj_destroy((object *)page);
}

EXPORT int mlx5dv_devx_general_cmd(struct ibv_context *context, const void *in, size_t inlen,
                                   void *out, size_t outlen) {
    (void)context;
    RULE(GET(query_hca_cap_in, opcode) == MLX5_CMD_OP_QUERY_HCA_CAP
             && GET(query_hca_cap_in, op_mod) == 1,
         "only the query of current general capabilities is modelled");
    SIZES(query_hca_cap);
    if (lacks("firmware"))
        return EPERM;
    memset(out, 0, outlen);
    SET(query_hca_cap_out, capability.cmd_hca_cap.rndv_offload_rc, 1);
    SET(query_hca_cap_out, capability.cmd_hca_cap.ext_stride_num_range, !lacks("strides"));
    return 0;
}

static struct ibv_pd *domain_of(object *user, uint32_t number) {
    struct ibv_pd *pd = context_of(user->context)->domain;
    RULE(pd && pd->handle == number, "a command names another protection domain");
    return pd;
}

static void create_queue(object *new, const void *in) {
    RULE(QUEUE(topology) == MLX5_XRQC_TOPOLOGY_TAG_MATCHING && QUEUE(offload) == MLX5_XRQC_OFFLOAD_RNDV
             && QUEUE(wq.wq_type) == MLX5_WQ_TYPE_LINKED_LIST_STRIDING_RQ,
         "only a tag-matching queue with a linked list of multi-packet receives is modelled");
    uint32_t strides = 1 << (9 + ((int8_t)(QUEUE(wq.log_wqe_num_of_strides) << 4) >> 4));
    uint32_t size = 1 << QUEUE(tag_matching_topology_context.log_matching_list_sz);
    struct receives *queue = new->queue = NEW(struct receives);
    *queue = (struct receives){.ibv.pd = domain_of(new, QUEUE(wq.pd)), .direct = true,
                               .count = 1 << QUEUE(wq.log_wq_sz),
                               .stride = 1 << QUEUE(wq.log_wq_stride)};
    RULE(strides >= 8 && queue->stride >= 16 * (1 + strides) && size <= 128,
         "a queue has %u tags, and %u strides in an entry of %u bytes", size, strides, queue->stride);
    queue->ring = use_memory(new, QUEUE(wq.wq_umem_id), 0, queue->count * queue->stride);
    queue->record = use_memory(new, QUEUE(wq.dbr_umem_id), QUEUE(wq.dbr_addr), 4);
    queue->tags = new_tags(size, strides, 64 << QUEUE(wq.log_wqe_stride_size));
    new->completions = find_completions(QUEUE(cqn));
    RULE(new->completions && new->completions->ring, "a queue names no ring of completions");
    new->completions->users++;
    adopt(queue->ibv.pd, 1);
}

static void create_pair(object *new, const void *in) {
    object *queue = use(new, TAG_QUEUE, PAIR(srqn_rmpn_xrqn));
    RULE(PAIR(st) == MLX5_QPC_ST_RC && PAIR(pm_state) == MLX5_QPC_PM_STATE_MIGRATED
             && PAIR(rq_type) == 1 && !PAIR(cs_req) && !PAIR(cs_res),
         "only a reliable pair on a shared queue, with nothing scattered to entries, is modelled");
    RULE(PAIR(cqn_snd) == queue->completions->number && PAIR(cqn_rcv) == PAIR(cqn_snd),
         "only a pair that completes where its queue does is modelled");
    RULE(PAIR(no_sq) == (PAIR(offload_type) == MLX5_QPC_OFFLOAD_TYPE_RNDV),
         "a pair's send side is either software's or the NIC's");
    struct pair *pair = new->pair = new_pair(domain_of(new, PAIR(pd)), RELIABLE, queue->completions,
                                             queue->completions, queue->queue);
    pair->offloads = PAIR(no_sq);
    pair->direct = pair->shares_doorbell = !pair->offloads;
    pair->blocks = pair->offloads ? 0 : 1 << PAIR(log_sq_size);
    pair->doorbell = use(new, DOORBELL, PAIR(uar_page))->doorbell.reg_addr;
    pair->ring = use_memory(new, GET(create_qp_in, wq_umem_id), 0, pair->blocks * BLOCK);
    /* Linux has no name for the context's last word, which libmlx5 calls dbr_umem_id. */
    uint32_t memory = get(in, offsetof(BITS(create_qp_in), qpc) + sizeof(BITS(qpc)) - 32, 32);
    pair->record = use_memory(new, memory, PAIR(dbr_addr), 8);
    wake_nic();
}

EXPORT object *mlx5dv_devx_obj_create(struct ibv_context *context, const void *in, size_t inlen,
                                      void *out, size_t outlen) {
    LOCKED;
    bool queue = GET(create_qp_in, opcode) == MLX5_CMD_OP_CREATE_XRQ;
    RULE(queue || GET(create_qp_in, opcode) == MLX5_CMD_OP_CREATE_QP, "a command is not modelled");
    object *new = new_object(context, queue ? TAG_QUEUE : TAG_PAIR);
    memset(out, 0, outlen);
    if (queue) {
        SIZES(create_xrq);
        create_queue(new, in);
        SET(create_xrq_out, xrqn, new->number);
    } else {
        SIZES(create_qp);
        create_pair(new, in);
        SET(create_qp_out, qpn, new->pair->number);
    }
    return new;
}

/* Each step is held to the rules of the verb that it stands for. */
EXPORT int mlx5dv_devx_obj_modify(object *changed, const void *in, size_t inlen, void *out,
                                  size_t outlen) {
    LOCKED;
    struct pair *pair = changed->pair;
    uint16_t opcode = GET(qp_2err_in, opcode);
    RULE(pair && GET(qp_2err_in, qpn) == pair->number, "a command names another queue pair");
    memset(out, 0, outlen);
    if (opcode == MLX5_CMD_OP_2ERR_QP) {
        SIZES(qp_2err);
        return modify_pair(pair, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
    }
    SIZES(rtr2rts_qp);
    RULE(opcode >= MLX5_CMD_OP_RST2INIT_QP && opcode <= MLX5_CMD_OP_RTS2RTS_QP,
         "the command %#x is not modelled", opcode);
    enum ibv_qp_state from = opcode - MLX5_CMD_OP_RST2INIT_QP;
    RULE(pair->ibv.state == from || pair->ibv.state == IBV_QPS_ERR,
         "the command %#x meets the state %d", opcode, pair->ibv.state);
    struct ibv_qp_attr given = {
        .qp_state = MIN(from + 1, IBV_QPS_RTS), .port_num = PATH(vhca_port_num),
        .pkey_index = PATH(pkey_index), .path_mtu = PAIR(mtu), .dest_qp_num = PAIR(remote_qpn),
        .rq_psn = PAIR(next_rcv_psn), .sq_psn = PAIR(next_send_psn), .timeout = PATH(ack_timeout),
        .max_dest_rd_atomic = 1 << PAIR(log_rra_max), .max_rd_atomic = 1 << PAIR(log_sra_max),
        .rnr_retry = PAIR(rnr_retry),
        .ah_attr = {.port_num = PATH(vhca_port_num), .dlid = PATH(rlid), .is_global = PATH(grh),
                    .grh.sgid_index = PATH(src_addr_index)}};
    size_t gid = offsetof(BITS(create_qp_in), qpc.primary_address_path.rgid_rip) / 8;
    memcpy(&given.ah_attr.grh.dgid, (const uint8_t *)in + gid, 16);
    RULE(from != IBV_QPS_INIT || PAIR(log_msg_max) == 30, "a pair's largest message is not set");
    int mask = from == IBV_QPS_RTS ? IBV_QP_ACCESS_FLAGS : STEPS[RELIABLE][from];
    int error = modify_pair(pair, &given, mask | IBV_QP_STATE);
    /* The bits 1 to 3 select reads, atomics and writes. */
    if (GET(rtr2rts_qp_in, opt_param_mask) == 0xe)
        pair->attributes.qp_access_flags = PAIR(rre) * IBV_ACCESS_REMOTE_READ
                                           | PAIR(rwe) * IBV_ACCESS_REMOTE_WRITE
                                           | (PAIR(rae) && PAIR(atomic_mode)) * IBV_ACCESS_REMOTE_ATOMIC;
    return error;
}
