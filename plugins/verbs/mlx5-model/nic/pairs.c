/* Queue pairs of every transport, and the attributes that each change of state takes. */
#include "nic.h"

#include <sys/mman.h>

struct pairs pairs;
static struct pair *numbered[1 << PAIR_BITS];

struct pair *find_pair(uint32_t number) {
    struct pair *pair = numbered[number % (1 << PAIR_BITS)];
    return pair && pair->number == number ? pair : NULL;
}

static uint32_t pairs_left = UINT32_MAX;

EXPORT void mlx5_model_allow_pairs(uint32_t number) {
    LOCKED;
    pairs_left = number;
}

struct pair *new_pair(struct ibv_pd *pd, enum transport transport, struct completions *sent,
                      struct completions *received, struct receives *receives) {
    static uint32_t last, epochs;
    if (!pairs_left)
        return refuse(ENOMEM);
    pairs_left--;
    for (int tries = 1 << PAIR_BITS; numbered[last = (last + 1) % (1 << PAIR_BITS)];)
        if (!--tries)
            return refuse(ENOMEM);
    struct pair *pair = numbered[last] = NEW(struct pair);
    *pair = (struct pair){.transport = transport, .device = context_of(pd->context)->device,
                          .sent = sent, .received = received, .receives = receives,
                          .number = join_fabric() << PAIR_BITS | last, .epoch = ++epochs << 16};
    /* A target gets its number only when it is ready. */
    pair->ibv = (struct ibv_qp){.context = pd->context, .pd = pd,
                                .qp_num = transport == TARGET ? 0 : pair->number};
    STAILQ_INIT(&pair->works);
    LIST_INSERT_HEAD(&pairs, pair, link);
    sent->users++;
    received->users++;
    if (receives)
        receives->users++;
    adopt(pd, 1);
    count("queue pairs", 1);
    return pair;
}

static struct pair *create(struct ibv_pd *pd, enum transport transport,
                           struct ibv_qp_init_attr *wanted) {
    struct ibv_qp_cap cap = wanted->cap;
    if (cap.max_inline_data > 512 || cap.max_send_sge > MAX_SEGMENTS || cap.max_send_wr > 8192)
        return refuse(EINVAL);
    RULE(!wanted->sq_sig_all, "signalling every request is not modelled");
    RULE(!wanted->srq == (transport == DATAGRAM || transport == INITIATOR),
         "a shared receive queue goes with reliable pairs and targets, and only with them");
    struct receives *receives = wanted->srq ? OUTER(wanted->srq, struct receives, ibv) : NULL;
    struct pair *pair = new_pair(pd, transport, OUTER(wanted->send_cq, struct completions, ibv),
                                 OUTER(wanted->recv_cq, struct completions, ibv), receives);
    if (!pair)
        return NULL;
    if (transport == DATAGRAM)
        pair->receives = new_receives(pd, cap.max_recv_wr);
    /* The ring holds that many of the largest request. */
    uint32_t largest = (transport == RELIABLE ? 48 : 96)
                       + MAX(16 * cap.max_send_sge, 4 + cap.max_inline_data);
    for (pair->blocks = 1; pair->blocks < cap.max_send_wr * howmany(largest, BLOCK);)
        pair->blocks *= 2;
    pair->cap = cap;
    return pair;
}

EXPORT struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *wanted) {
    LOCKED;
    if (wanted->qp_type != IBV_QPT_RC && wanted->qp_type != IBV_QPT_UD)
        return refuse(EOPNOTSUPP);
    return (struct ibv_qp *)create(pd, wanted->qp_type == IBV_QPT_RC ? RELIABLE : DATAGRAM, wanted);
}

EXPORT struct ibv_qp *mlx5dv_create_qp(struct ibv_context *context,
                                       struct ibv_qp_init_attr_ex *wanted,
                                       struct mlx5dv_qp_init_attr *special) {
    LOCKED;
    if (lacks("dc"))
        return refuse(EOPNOTSUPP);
    RULE(wanted->qp_type == IBV_QPT_DRIVER && special->comp_mask == MLX5DV_QP_INIT_ATTR_MASK_DC,
         "mlx5dv_create_qp is modelled for the dynamically connected transport only");
    RULE(wanted->comp_mask == IBV_QP_INIT_ATTR_PD && wanted->pd->context == context,
         "a dynamically connected pair lacks its domain");
    enum mlx5dv_dc_type type = special->dc_init_attr.dc_type;
    RULE(type == MLX5DV_DCTYPE_DCT || type == MLX5DV_DCTYPE_DCI, "%d is no DC type", type);
    struct pair *pair = create(wanted->pd, type == MLX5DV_DCTYPE_DCT ? TARGET : INITIATOR,
                               (struct ibv_qp_init_attr *)wanted);
    if (pair && type == MLX5DV_DCTYPE_DCT)
        pair->key = special->dc_init_attr.dct_access_key;
    return (struct ibv_qp *)pair;
}

static void enter_state(struct pair *pair, enum ibv_qp_state state) {
    if (state == IBV_QPS_ERR) {
        fail_pair(pair, IBV_WC_WR_FLUSH_ERR);
    } else if (state == IBV_QPS_RESET) {
        drop_works(pair);
        forget_completions(pair->sent, pair);
        forget_completions(pair->received, pair);
        pair->posted = pair->reaped = pair->fetched = pair->reported = 0;
        if (pair->direct && !pair->shares_doorbell) {
            pair->record[MLX5_SND_DBR] = 0;
            memset(pair->doorbell, 0, 2 * BLUEFLAME);
        }
        if (pair->transport == DATAGRAM)
            empty_receives(pair->receives);
    }
    pair->ibv.state = state;
}

void free_pair(struct pair *pair) {
    enter_state(pair, IBV_QPS_RESET);
    if (pair->transport == DATAGRAM)
        free_receives(pair->receives);
    else if (pair->receives)
        pair->receives->users--;
    pair->sent->users--;
    pair->received->users--;
    numbered[pair->number % (1 << PAIR_BITS)] = NULL;
    LIST_REMOVE(pair, link);
    adopt(pair->ibv.pd, -1);
    count("queue pairs", -1);
    free(pair);
}

EXPORT int ibv_destroy_qp(struct ibv_qp *qp) {
    LOCKED;
    struct pair *pair = OUTER(qp, struct pair, ibv), was = *pair;
    RULE(!qp->events_completed, "a queue pair is destroyed before its event is acknowledged");
    free_pair(pair);
    if (was.direct) {
        munmap(was.ring, was.blocks * BLOCK);
        munmap(was.doorbell, PAGE);
        free(was.record);
    }
    return 0;
}

enum {
    PLACE = IBV_QP_PKEY_INDEX | IBV_QP_PORT,
    PATH = IBV_QP_AV | IBV_QP_PATH_MTU,
    PEER = IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
    RETRIES = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY
              | IBV_QP_MAX_QP_RD_ATOMIC,
    NEVER = -1,
};

/* By transport, the attributes of the steps to INIT, RTR and RTS. */
const int STEPS[][3] = {
    [RELIABLE] = {PLACE | IBV_QP_ACCESS_FLAGS, PATH | PEER, RETRIES},
    [DATAGRAM] = {PLACE | IBV_QP_QKEY, 0, IBV_QP_SQ_PSN},
    [INITIATOR] = {PLACE, PATH, RETRIES},
    [TARGET] = {PLACE | IBV_QP_ACCESS_FLAGS, PATH | IBV_QP_MIN_RNR_TIMER, NEVER},
};

int modify_pair(struct pair *pair, const struct ibv_qp_attr *given, int mask) {
    struct ibv_qp *qp = &pair->ibv;
    enum ibv_qp_state from = qp->state, to = given->qp_state;
    int needed = NEVER;
    if (to == IBV_QPS_RESET || to == IBV_QPS_ERR)
        needed = pair->transport == TARGET ? NEVER : 0;
    else if (from == IBV_QPS_ERR && to == IBV_QPS_RTS)
        /* Software cannot know that the NIC has just stopped it. */
        return EINVAL;
    else if (to == from + 1 && to <= IBV_QPS_RTS)
        needed = STEPS[pair->transport][from];
    else if (from == IBV_QPS_RTS && to == from && pair->transport == RELIABLE)
        needed = IBV_QP_ACCESS_FLAGS;
    RULE(needed != NEVER, "a queue pair cannot go from state %d to %d", from, to);
    RULE(mask == (needed | IBV_QP_STATE), "the step to state %d takes the attributes %#x, not %#x",
         to, needed | IBV_QP_STATE, mask);

    if (pair->transport == INITIATOR && to == IBV_QPS_RTS && given->max_rd_atomic > MAX_READS / 4)
        return EINVAL;
    if (mask & IBV_QP_AV && !resolves())
        return ETIMEDOUT;
    struct ibv_qp_attr *kept = &pair->attributes;
#define TAKE(bit, field, valid)                                                                    \
    if (mask & (bit)) {                                                                            \
        __typeof__(given->field) value = kept->field = given->field;                               \
        RULE(valid, "a queue pair's " #field " is %u", value);                                     \
    }
    TAKE(IBV_QP_PORT, port_num, value == 1);
    TAKE(IBV_QP_PKEY_INDEX, pkey_index, value == 0);
    TAKE(IBV_QP_QKEY, qkey, value < 1u << 31);
    TAKE(IBV_QP_ACCESS_FLAGS, qp_access_flags, value < 16);
    TAKE(IBV_QP_PATH_MTU, path_mtu, value && value <= pair->device->mtu);
    TAKE(IBV_QP_DEST_QPN, dest_qp_num, value && value < 1 << 24);
    TAKE(IBV_QP_RQ_PSN, rq_psn, value < 1 << 24);
    TAKE(IBV_QP_SQ_PSN, sq_psn, value < 1 << 24);
    TAKE(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic, value <= MAX_READS);
    TAKE(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic, value && value <= MAX_READS);
    TAKE(IBV_QP_TIMEOUT, timeout, value && value < 32);
    TAKE(IBV_QP_RNR_RETRY, rnr_retry, value == 7);
    if (mask & IBV_QP_AV && pair->transport == RELIABLE)
        check_path(pair->device, &given->ah_attr);
    else if (mask & IBV_QP_AV)
        RULE(given->ah_attr.port_num == 1 && given->ah_attr.is_global >= pair->device->ethernet,
             "a dynamically connected pair lacks its port, or on RoCE its global header");
    if (to == IBV_QPS_RTR)
        qp->qp_num = pair->number;
    enter_state(pair, to);
    return 0;
}

EXPORT int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *given, int mask) {
    LOCKED;
    return modify_pair(OUTER(qp, struct pair, ibv), given, mask);
}
