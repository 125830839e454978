/* What libmlx5 lets software do by itself: the rings' addresses, send doorbells, and the NIC's
 * format of work requests. */
#include "nic.h"

enum { SEGMENT = 16, MAX_BYTES = 63 * SEGMENT };

EXPORT bool mlx5dv_is_supported(struct ibv_device *device) {
    (void)device;
    return !lacks("direct");
}

static void describe_pair(struct pair *pair, struct mlx5dv_qp *out) {
    RULE(pair->transport != TARGET && !pair->posted, "software takes over a pair that is in use");
    if (!pair->direct) {
        pair->direct = rings_taken = true;
        pair->ring = pages(pair->blocks * BLOCK);
        pair->doorbell = pages(PAGE);
        pair->record = zeroes(2 * sizeof *pair->record);
    }
    *out = (struct mlx5dv_qp){.dbrec = pair->record, .sq = {pair->ring, pair->blocks, BLOCK},
                              .bf = {pair->doorbell, lacks("blueflame") ? 0 : BLUEFLAME}};
}

EXPORT int mlx5dv_init_obj(struct mlx5dv_obj *objects, uint64_t kinds) {
    LOCKED;
    RULE(!lacks("direct"), "libmlx5 is given another vendor's object");
    if (kinds & MLX5DV_OBJ_QP)
        describe_pair(OUTER(objects->qp.in, struct pair, ibv), objects->qp.out);
    if (kinds & MLX5DV_OBJ_CQ)
        describe_completions(objects->cq.in, objects->cq.out);
    if (kinds & MLX5DV_OBJ_SRQ)
        describe_receives(objects->srq.in, objects->srq.out);
    if (kinds & MLX5DV_OBJ_DM)
        describe_memory(objects->dm.in, objects->dm.out);
    if (kinds & MLX5DV_OBJ_AH)
        objects->ah.out->av = (struct mlx5_wqe_av *)vector_of(objects->ah.in);
    if (kinds & MLX5DV_OBJ_PD)
        objects->pd.out->pdn = objects->pd.in->handle;
    wake_nic();
    return 0;
}

static uint8_t *block_at(const struct pair *pair, uint16_t index) {
    return pair->ring + index % pair->blocks * BLOCK;
}

void check_untouched(const struct pair *pair, const struct work *work) {
    for (int at = 0; at < work->blocks; at++)
        RULE(!memcmp(block_at(pair, work->index + at), work->copy + at * BLOCK, BLOCK),
             "a work request is overwritten before its completion");
}

/* The next `size` bytes of a request. */
static const void *next(const uint8_t **at, const uint8_t *end, size_t size) {
    RULE(*at + size <= end, "a work request is shorter than its opcode needs");
    return (*at += size) - size;
}

static void decode_data(struct work *work, const uint8_t *at, const uint8_t *end) {
    while (at < end) {
        uint32_t length = be32toh(((const struct mlx5_wqe_inl_data_seg *)at)->byte_count);
        if (length & MLX5_INLINE_SEG) {
            RULE(!work->inlined && !work->count, "inline data after other data is not modelled");
            work->length = length & ~MLX5_INLINE_SEG;
            const uint8_t *data = next(&at, end, roundup(4 + work->length, SEGMENT));
            work->inlined = memcpy(zeroes(work->length), data + 4, work->length);
            if (work->length && breaks("direct"))
                work->inlined[work->length - 1] ^= 1;
        } else {
            RULE(work->count < MAX_SEGMENTS, "a work request has too many segments");
            work->segments[work->count++] = segment_of(next(&at, end, SEGMENT));
        }
    }
}

static void decode(struct pair *pair, struct work *work, const uint8_t *at, const uint8_t *end) {
    if (pair->transport == INITIATOR) {
        const struct mlx5_wqe_av *vector = next(&at, end, sizeof *vector);
        RULE(be32toh(vector->dqp_dct) & MLX5_EXTENDED_UD_AV, "a whole address is not marked so");
        check_vector(pair->device, vector);
        work->target = be32toh(vector->dqp_dct) & 0xffffff;
        work->key = be64toh(vector->key.dc_key);
    }
    if (work->opcode != MLX5_OPCODE_SEND && work->opcode != MLX5_OPCODE_SEND_IMM) {
        const struct mlx5_wqe_raddr_seg *remote = next(&at, end, sizeof *remote);
        RULE(!remote->reserved, "a remote address's reserved bytes are not zero");
        work->remote = be64toh(remote->raddr);
        work->rkey = be32toh(remote->rkey);
        if (work->opcode == MLX5_OPCODE_ATOMIC_CS || work->opcode == MLX5_OPCODE_ATOMIC_FA) {
            const struct mlx5_wqe_atomic_seg *atomic = next(&at, end, sizeof *atomic);
            work->swap = be64toh(atomic->swap_add);
            work->compare = be64toh(atomic->compare);
        } else {
            RULE(work->opcode == MLX5_OPCODE_RDMA_WRITE || work->opcode == MLX5_OPCODE_RDMA_READ,
                 "the opcode %#x is not modelled", work->opcode);
        }
    }
    decode_data(work, at, end);
}

/* Takes the next request out of the ring, which the record says is filled up to `filled`. */
static void fetch(struct pair *pair, uint16_t filled) {
    const struct mlx5_wqe_ctrl_seg *control = (void *)block_at(pair, pair->fetched);
    uint32_t first = be32toh(control->opmod_idx_opcode), second = be32toh(control->qpn_ds);
    uint32_t bytes = (second & 0xff) * SEGMENT;
    RULE(first >> 8 == pair->fetched, "the request at %u has the index %u", pair->fetched,
         first >> 8);
    RULE(second >> 8 == pair->number, "a request names another queue pair");
    RULE(bytes && bytes <= MAX_BYTES, "a request has %u bytes", bytes);
    RULE(!control->signature && !control->dci_stream_channel_id
             && !(control->fm_ce_se & ~(MLX5_WQE_CTRL_CQ_UPDATE | MLX5_WQE_CTRL_FENCE)),
         "a request has stray bits in its control segment");
    struct work *work = NEW(struct work);
    *work = (struct work){.opcode = first & 0xff, .immediate = control->imm,
                          .signalled = control->fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE,
                          .fenced = control->fm_ce_se & MLX5_WQE_CTRL_FENCE,
                          .index = pair->fetched, .blocks = howmany(bytes, BLOCK)};
    RULE(work->blocks <= (uint16_t)(filled - pair->fetched), "a doorbell rang without its record");
    work->copy = zeroes(work->blocks * BLOCK);
    for (int at = 0; at < work->blocks; at++)
        memcpy(work->copy + at * BLOCK, block_at(pair, pair->fetched++), BLOCK);
    if (work->opcode == MLX5_OPCODE_TAG_MATCHING) {
        change_list(pair, work, work->copy + sizeof *control, bytes - sizeof *control);
        return free_work(work);
    }
    count("direct requests", 1);
    decode(pair, work, work->copy + sizeof *control, work->copy + bytes);
    submit(pair, work);
}

static uint16_t filled_blocks(const struct pair *pair) {
    uint16_t filled = be32toh(__atomic_load_n(&pair->record[MLX5_SND_DBR], __ATOMIC_ACQUIRE));
    RULE((uint16_t)(filled - pair->reported) <= pair->blocks, "a send queue has overrun");
    return filled;
}

/* The NIC goes only as far as the doorbell says, so a record without one has no effect. */
static void follow(struct pair *pair, uint64_t rung) {
    uint16_t index = be64toh(rung) >> 40, filled = filled_blocks(pair);
    RULE(pair->sent->ring, "a pair is taken over without its completion queue");
    /* The other half may have been seen first. */
    if ((int16_t)(index - pair->fetched) < 0)
        return;
    RULE((int16_t)(filled - index) > 0, "a doorbell rang without its record");
    RULE(!memcmp(&rung, block_at(pair, index), 8), "a doorbell differs from its request");
    while ((int16_t)(index - pair->fetched) >= 0)
        fetch(pair, filled);
}

/* A doorbell is the first 8 bytes of the last request, in either half of the register. */
static bool take_doorbell(struct pair *pair, uint64_t *half) {
    if (!__atomic_load_n(half, __ATOMIC_RELAXED))
        return false;
    /* Pairs with software's barrier between the record and the doorbell. */
    uint64_t rung = __atomic_exchange_n(half, 0, __ATOMIC_ACQUIRE);
    struct pair *named = find_pair((uint32_t)be64toh(rung) >> 8);
    RULE(named ? named->direct && named->doorbell == pair->doorbell : pair->shares_doorbell,
         "a doorbell names another queue pair");
    if (named)
        follow(named, rung);
    /* Unlike a NIC, the model can miss a doorbell that another pair's has overwritten. */
    if (pair->shares_doorbell)
        LIST_FOREACH(named, &pairs, link)
            if (named->direct && named->doorbell == pair->doorbell)
                for (uint16_t filled = filled_blocks(named); named->fetched != filled;)
                    fetch(named, filled);
    return true;
}

/* Whether there is any doorbell to watch. */
bool watch_doorbells(bool *rang) {
    if (!rings_taken)
        return false;
    bool any = false;
    struct pair *pair;
    LIST_FOREACH(pair, &pairs, link)
        if (pair->direct) {
            any = true;
            *rang |= take_doorbell(pair, (uint64_t *)pair->doorbell);
            *rang |= take_doorbell(pair, (uint64_t *)(pair->doorbell + BLUEFLAME));
        }
    return any;
}
