/* The sending side: work requests become packets, and answers become completions, all in order. */
#include "nic.h"

enum { WINDOW = 64, WINDOW_BYTES = 4 * CHUNK };
/* A NIC would go on trying for as long as the queue pair's time-out says. */
static const uint64_t SILENCE_NS = 20 * 1000 * 1000;

static bool fetches(const struct work *work) {
    return work->opcode == MLX5_OPCODE_RDMA_READ || work->opcode == MLX5_OPCODE_ATOMIC_CS
           || work->opcode == MLX5_OPCODE_ATOMIC_FA;
}

/* Copies between a request's buffers, from `position` on, and `bytes`. */
static void move(struct pair *pair, struct work *work, uint32_t position, uint8_t *bytes,
                 uint32_t length) {
    if (position < work->inlined_length) {
        uint32_t step = MIN(length, work->inlined_length - position);
        memcpy(bytes, work->inlined + position, step);
        position += step, bytes += step, length -= step;
    }
    position -= work->inlined_length;
    for (const struct ibv_sge *segment = work->segments; length; segment++) {
        uint32_t skipped = MIN(position, segment->length);
        uint32_t step = MIN(length, segment->length - skipped);
        uint8_t *own = local_bytes(pair->ibv.pd, segment, fetches(work)) + skipped;
        memcpy(fetches(work) ? own : bytes, fetches(work) ? bytes : own, step);
        position -= skipped, bytes += step, length -= step;
    }
}

static struct work *pop(struct pair *pair) {
    struct work *work = STAILQ_FIRST(&pair->works);
    STAILQ_REMOVE_HEAD(&pair->works, link);
    if (pair->unsent == work)
        pair->unsent = STAILQ_FIRST(&pair->works);
    return work;
}

void free_work(struct work *work) {
    free(work->inlined);
    free(work->copy);
    free(work);
}

/* Ends the oldest request. */
static void finish(struct pair *pair, enum ibv_wc_status status) {
    struct work *work = pop(pair);
    if (work->copy)
        check_untouched(pair, work);
    if (work->then) {
        work->then(work, status);
    } else if (status || work->signalled) {
        pair->reported = work->index + work->blocks;
        complete(pair->sent, (struct completion){
            .kind = status ? MLX5_CQE_REQ_ERR : MLX5_CQE_REQ, .status = status,
            .wr_id = work->wr_id, .opcode = work->opcode, .pair = pair->number,
            .length = work->length, .index = work->index, .sequence = work->sequence});
    }
    free_work(work);
}

/* Voids the answers that are on their way. */
static void ground(struct pair *pair) {
    pair->epoch++;
    pair->deadline = pair->flying = pair->flying_bytes = pair->flying_reads = 0;
}

void drop_works(struct pair *pair) {
    while (!STAILQ_EMPTY(&pair->works))
        free_work(pop(pair));
    ground(pair);
}

void fail_pair(struct pair *pair, enum ibv_wc_status status) {
    pair->ibv.state = IBV_QPS_ERR;
    for (; !STAILQ_EMPTY(&pair->works); status = IBV_WC_WR_FLUSH_ERR)
        finish(pair, status);
    ground(pair);
}

static bool must_wait(const struct pair *pair, const struct work *work) {
    return pair->flying >= WINDOW || pair->flying_bytes >= WINDOW_BYTES
           /* An initiator is connected to one target at a time. */
           || (pair->flying && pair->flying_to != work->target)
           || (work->fenced && !work->sent && pair->flying_reads)
           || (fetches(work) && pair->flying_reads >= pair->attributes.max_rd_atomic);
}

static void send_packets(struct pair *pair) {
    static struct packet *packet;
    packet = packet ?: zeroes(sizeof *packet + CHUNK);
    for (struct work *work; (work = pair->unsent) && !must_wait(pair, work);) {
        uint32_t length = MIN(CHUNK, work->length - work->sent);
        *packet = (struct packet){
            .transport = pair->transport, .opcode = work->opcode,
            .mtu = pair->attributes.path_mtu, .ethernet = pair->device->ethernet,
            .opens = !pair->flying, .last = work->sent + length == work->length,
            .source = pair->number, .target = work->target, .epoch = pair->epoch,
            .psn = pair->attributes.sq_psn++ & 0xffffff, .immediate = work->immediate,
            .key = work->key, .rkey = work->rkey, .remote = work->remote + work->sent,
            .position = work->sent, .length = length, .carried = fetches(work) ? 0 : length,
            .compare = work->compare, .swap = work->swap};
        move(pair, work, work->sent, packet->data, packet->carried);
        work->sent += length;
        if (packet->last)
            pair->unsent = STAILQ_NEXT(work, link);
        if (pair->transport == DATAGRAM) {
            finish(pair, IBV_WC_SUCCESS);
        } else {
            pair->flying++;
            pair->flying_bytes += length;
            pair->flying_reads += fetches(work);
            pair->flying_to = work->target;
        }
        transmit(packet->target, packet);
    }
}

void submit(struct pair *pair, struct work *work) {
    RULE(pair->ibv.state == IBV_QPS_RTS || pair->ibv.state == IBV_QPS_ERR,
         "a request is posted in the state %d", pair->ibv.state);
    work->inlined_length = work->length;
    for (int at = 0; at < work->count; at++) {
        local_bytes(pair->ibv.pd, &work->segments[at], fetches(work));
        work->length += work->segments[at].length;
    }
    bool sends = work->opcode == MLX5_OPCODE_SEND || work->opcode == MLX5_OPCODE_SEND_IMM;
    bool atomic = fetches(work) && work->opcode != MLX5_OPCODE_RDMA_READ;
    RULE(!sends || work->length <= CHUNK, "a send of %u bytes is not modelled", work->length);
    RULE(!fetches(work) || !work->inlined, "a read or an atomic is inline");
    RULE(!atomic || (work->length == 8 && work->remote % 8 == 0), "an atomic is not of one word");
    RULE(pair->transport != DATAGRAM || (sends && work->length <= 128u << pair->device->mtu),
         "a datagram is not a send of one packet");
    if (pair->transport == RELIABLE)
        work->target = pair->attributes.dest_qp_num;
    work->owner = pair;
    STAILQ_INSERT_TAIL(&pair->works, work, link);
    pair->unsent = pair->unsent ?: work;
    if (pair->ibv.state == IBV_QPS_ERR)
        finish(pair, IBV_WC_WR_FLUSH_ERR);
    else
        send_packets(pair);
}

static bool has_deadlines;

static void fall_silent(struct pair *pair) {
    has_deadlines = true;
    pair->deadline = pair->deadline ?: now() + SILENCE_NS;
    wake_nic();
}

void process_gone(uint32_t process) {
    struct pair *pair;
    LIST_FOREACH(pair, &pairs, link)
        if (pair->flying && pair->flying_to >> PAIR_BITS == process)
            fall_silent(pair);
}

bool watch_deadlines(void) {
    if (!has_deadlines)
        return false;
    has_deadlines = false;
    struct pair *pair;
    LIST_FOREACH(pair, &pairs, link)
        if (pair->deadline && pair->deadline <= now())
            fail_pair(pair, IBV_WC_RETRY_EXC_ERR);
        else
            has_deadlines |= pair->deadline != 0;
    return has_deadlines;
}

void take_answer(const struct packet *answer) {
    struct pair *pair = find_pair(answer->source);
    if (!pair || pair->epoch != answer->epoch)
        return;
    if (answer->verdict == NO_ANSWER)
        return fall_silent(pair);
    if (answer->verdict != DONE)
        return fail_pair(pair, answer->verdict == INVALID ? IBV_WC_REM_INV_REQ_ERR
                                                          : IBV_WC_REM_ACCESS_ERR);
    struct work *work = STAILQ_FIRST(&pair->works);
    if (!--pair->flying)
        pair->deadline = 0;
    pair->flying_bytes -= answer->length;
    pair->flying_reads -= fetches(work);
    if (fetches(work))
        move(pair, work, answer->position, (uint8_t *)answer->data, answer->length);
    if (answer->last)
        finish(pair, IBV_WC_SUCCESS);
    send_packets(pair);
}

static uint8_t opcode_of(enum ibv_wr_opcode opcode) {
    switch (opcode) {
    case IBV_WR_SEND: return MLX5_OPCODE_SEND;
    case IBV_WR_SEND_WITH_IMM: return MLX5_OPCODE_SEND_IMM;
    case IBV_WR_RDMA_WRITE: return MLX5_OPCODE_RDMA_WRITE;
    case IBV_WR_RDMA_READ: return MLX5_OPCODE_RDMA_READ;
    case IBV_WR_ATOMIC_CMP_AND_SWP: return MLX5_OPCODE_ATOMIC_CS;
    case IBV_WR_ATOMIC_FETCH_AND_ADD: return MLX5_OPCODE_ATOMIC_FA;
    default: misuse("the opcode %d is not modelled", opcode);
    }
}

static void take_buffers(const struct pair *pair, struct work *work, const struct ibv_send_wr *wr) {
    RULE(wr->num_sge <= (int)pair->cap.max_send_sge, "a request has %d segments", wr->num_sge);
    if (wr->send_flags & IBV_SEND_INLINE)
        work->inlined = zeroes(pair->cap.max_inline_data);
    for (const struct ibv_sge *from = wr->sg_list; from < wr->sg_list + wr->num_sge; from++) {
        RULE(from->length, "a data segment has the length 0, which means 2 GiB");
        if (work->inlined) {
            RULE(work->length + from->length <= pair->cap.max_inline_data, "too much is inline");
            memcpy(work->inlined + work->length, (void *)from->addr, from->length);
            work->length += from->length;
        } else {
            work->segments[work->count++] = *from;
        }
    }
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad) {
    (void)bad;
    LOCKED;
    struct pair *pair = OUTER(qp, struct pair, ibv);
    RULE(!pair->direct && !pair->sent->ring && pair->transport <= DATAGRAM,
         "the library posts to a queue pair whose rings software has taken over");
    for (; wr; wr = wr->next) {
        RULE(pair->posted - pair->reaped < pair->cap.max_send_wr, "a send queue has overrun");
        struct work *work = NEW(struct work);
        *work = (struct work){.wr_id = wr->wr_id, .opcode = opcode_of(wr->opcode),
                              .signalled = wr->send_flags & IBV_SEND_SIGNALED,
                              .fenced = wr->send_flags & IBV_SEND_FENCE,
                              .immediate = wr->imm_data, .sequence = pair->posted++};
        if (pair->transport == DATAGRAM) {
            check_vector(pair->device, vector_of(wr->wr.ud.ah));
            work->target = wr->wr.ud.remote_qpn;
            work->key = wr->wr.ud.remote_qkey;
        } else if (wr->opcode >= IBV_WR_ATOMIC_CMP_AND_SWP) {
            bool adds = wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD;
            work->remote = wr->wr.atomic.remote_addr;
            work->rkey = wr->wr.atomic.rkey;
            work->compare = wr->wr.atomic.compare_add;
            work->swap = adds ? wr->wr.atomic.compare_add : wr->wr.atomic.swap;
        } else {
            work->remote = wr->wr.rdma.remote_addr;
            work->rkey = wr->wr.rdma.rkey;
        }
        take_buffers(pair, work, wr);
        count("library requests", pair->transport == RELIABLE);
        submit(pair, work);
    }
    return 0;
}

void offer_posting(struct ibv_context_ops *ops) { ops->post_send = post_send; }
