/* Completion queues. One is read through the library until software asks for its ring, and from
 * then on only in the NIC's own format. */
#include "nic.h"

#include <sys/eventfd.h>
#include <sys/mman.h>

/* The words of a queue's doorbell record. */
enum { CONSUMED, ARMED };
enum { INDEX_MASK = 0xffffff };

static LIST_HEAD(, completions) queues;
bool rings_taken;

struct channel {
    struct ibv_comp_channel ibv;
    LIST_HEAD(, completions) queues;
};

static struct completions *queue_of(struct ibv_cq *cq) {
    return OUTER(cq, struct completions, ibv);
}

struct completions *find_completions(uint32_t number) {
    struct completions *queue;
    LIST_FOREACH(queue, &queues, link)
        if (queue->number == number)
            break;
    return queue;
}

EXPORT struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context) {
    LOCKED;
    struct ibv_comp_channel *channel = &NEW(struct channel)->ibv;
    channel->context = context;
    channel->fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
    context_of(context)->objects++;
    return channel;
}

EXPORT int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    LOCKED;
    RULE(!channel->refcnt, "a channel is destroyed before its queue");
    context_of(channel->context)->objects--;
    close(channel->fd);
    free(channel);
    return 0;
}

EXPORT struct ibv_cq *ibv_create_cq(struct ibv_context *context, int entries, void *user,
                                    struct ibv_comp_channel *channel, int vector) {
    (void)vector;
    LOCKED;
    static uint32_t made = 0x400;
    struct completions *queue = NEW(struct completions);
    for (queue->capacity = 1; queue->capacity <= (uint32_t)entries;)
        queue->capacity *= 2;
    queue->ibv = (struct ibv_cq){.context = context, .channel = channel, .cq_context = user,
                                 .cqe = queue->capacity - 1};
    queue->number = ++made;
    STAILQ_INIT(&queue->entries);
    LIST_INSERT_HEAD(&queues, queue, link);
    if (channel) {
        channel->refcnt++;
        LIST_INSERT_HEAD(&OUTER(channel, struct channel, ibv)->queues, queue, in_channel);
    }
    context_of(context)->objects++;
    return &queue->ibv;
}

EXPORT int ibv_destroy_cq(struct ibv_cq *cq) {
    LOCKED;
    struct completions *queue = queue_of(cq);
    RULE(!queue->users, "a completion queue is destroyed while it is in use");
    RULE(queue->taken == queue->acknowledged, "a completion event was never acknowledged");
    if (queue->ring) {
        munmap(queue->ring, (size_t)queue->capacity * queue->entry_size);
        munmap(queue->doorbell, PAGE);
    }
    if (cq->channel) {
        cq->channel->refcnt--;
        LIST_REMOVE(queue, in_channel);
    }
    LIST_REMOVE(queue, link);
    context_of(cq->context)->objects--;
    free(queue);
    return 0;
}

static void notify(struct completions *queue) {
    if (queue->armed && queue->ibv.channel) {
        queue->armed = false;
        queue->events++;
        eventfd_write(queue->ibv.channel->fd, 1);
    }
}

/* A request with the sequence number of an event that has fired is a repetition, and does nothing. */
static void take_doorbell(struct completions *queue) {
    uint64_t *doorbell = (uint64_t *)(queue->doorbell + MLX5_CQ_DOORBELL);
    uint64_t rung = be64toh(__atomic_exchange_n(doorbell, 0, __ATOMIC_ACQUIRE));
    if (!rung)
        return;
    uint32_t request = rung >> 32, sequence = request >> 28;
    uint32_t record = be32toh(__atomic_load_n(&queue->record[ARMED], __ATOMIC_RELAXED));
    RULE((uint32_t)rung == queue->number, "a doorbell names another completion queue");
    RULE(sequence == queue->taken % 4, "a completion queue is armed out of sequence");
    RULE(record >> 28 == sequence && ((record - request) & INDEX_MASK) < INDEX_MASK / 2,
         "a completion queue's doorbell rang without its record");
    if (sequence == queue->events % 4) {
        queue->armed = true;
        if ((queue->produced - request) & INDEX_MASK)
            notify(queue);
    }
}

bool watch_completions(void) {
    if (!rings_taken)
        return false;
    bool any = false;
    struct completions *queue;
    LIST_FOREACH(queue, &queues, link)
        if (queue->ring) {
            any = true;
            take_doorbell(queue);
        }
    return any;
}

EXPORT int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **user) {
    for (eventfd_t one; !eventfd_read(channel->fd, &one);) {
        LOCKED;
        watch_completions();
        struct completions *queue;
        LIST_FOREACH(queue, &OUTER(channel, struct channel, ibv)->queues, in_channel)
            if (queue->taken != queue->events) {
                queue->taken++;
                *cq = &queue->ibv;
                *user = queue->ibv.cq_context;
                return 0;
            }
    }
    return -1;
}

EXPORT void ibv_ack_cq_events(struct ibv_cq *cq, unsigned number) {
    LOCKED;
    queue_of(cq)->acknowledged += number;
}

static int arm(struct ibv_cq *cq, int solicited) {
    LOCKED;
    RULE(!queue_of(cq)->ring, "the library arms a queue whose index software has taken over");
    RULE(!solicited, "solicited events are not modelled");
    queue_of(cq)->armed = true;
    return 0;
}

static enum ibv_wc_opcode opcode_of(const struct completion *entry) {
    switch (entry->kind == MLX5_CQE_REQ ? entry->opcode : MLX5_OPCODE_NOP) {
    case MLX5_OPCODE_NOP: return IBV_WC_RECV;
    case MLX5_OPCODE_RDMA_WRITE: return IBV_WC_RDMA_WRITE;
    case MLX5_OPCODE_RDMA_READ: return IBV_WC_RDMA_READ;
    case MLX5_OPCODE_ATOMIC_CS: return IBV_WC_COMP_SWAP;
    case MLX5_OPCODE_ATOMIC_FA: return IBV_WC_FETCH_ADD;
    default: return IBV_WC_SEND;
    }
}

/* Gives back the place in a work queue that an entry stands for. */
static void reap(struct completions *queue, struct completion *entry) {
    struct pair *pair = find_pair(entry->pair);
    if (entry->kind == MLX5_CQE_REQ || entry->kind == MLX5_CQE_REQ_ERR)
        pair->reaped = entry->sequence + 1;
    else
        recycle_receive(pair->receives, entry->index);
    STAILQ_REMOVE(&queue->entries, entry, completion, link);
    __atomic_fetch_sub(&queue->waiting, 1, __ATOMIC_RELAXED);
    free(entry);
}

static int poll_queue(struct ibv_cq *cq, int room, struct ibv_wc *out) {
    struct completions *queue = queue_of(cq);
    RULE(!queue->ring, "the library polls a queue whose index software has taken over");
    bool rings = context_of(cq->context)->has_rings, rang = false;
    if (!rings && !__atomic_load_n(&queue->waiting, __ATOMIC_RELAXED))
        return 0;
    LOCKED;
    /* A NIC would have seen them by now, even if the thread has not. */
    if (rings)
        watch_doorbells(&rang);
    int found = 0;
    for (struct completion *entry; found < room && (entry = STAILQ_FIRST(&queue->entries));) {
        out[found++] = (struct ibv_wc){
            .wr_id = entry->wr_id,
            .status = entry->status,
            .opcode = opcode_of(entry),
            .byte_len = entry->length,
            .imm_data = entry->immediate,
            .qp_num = entry->pair,
            .wc_flags = entry->kind == MLX5_CQE_RESP_SEND_IMM ? IBV_WC_WITH_IMM : 0,
        };
        reap(queue, entry);
    }
    return found;
}

/* As the library does when a queue pair is reset or destroyed. It leaves a ring alone. */
void forget_completions(struct completions *queue, struct pair *pair) {
    for (struct completion *entry = STAILQ_FIRST(&queue->entries), *next; entry; entry = next) {
        next = STAILQ_NEXT(entry, link);
        if (entry->pair == pair->number)
            reap(queue, entry);
    }
}

static uint8_t syndrome_of(enum ibv_wc_status status) {
    switch (status) {
    case IBV_WC_LOC_LEN_ERR: return MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
    case IBV_WC_REM_INV_REQ_ERR: return MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR;
    case IBV_WC_REM_ACCESS_ERR: return MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR;
    case IBV_WC_RETRY_EXC_ERR: return MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR;
    default: return MLX5_CQE_SYNDROME_WR_FLUSH_ERR;
    }
}

bool scatters(const struct completions *queue, uint32_t length) {
    return queue->ring && length && length <= queue->entry_size / 2;
}

static void write_entry(struct completions *queue, const struct completion *entry) {
    uint32_t consumed = be32toh(__atomic_load_n(&queue->record[CONSUMED], __ATOMIC_ACQUIRE));
    RULE(((queue->produced - consumed) & INDEX_MASK) < queue->capacity,
         "a completion queue has overrun, or its record is not kept");
    uint8_t *end = queue->ring + (queue->produced % queue->capacity + 1) * (size_t)queue->entry_size;
    struct mlx5_cqe64 *cqe = (struct mlx5_cqe64 *)end - 1;
    /* What has no meaning is not zero. */
    memset(end - queue->entry_size, 0xd7, queue->entry_size - 1);
    cqe->sop_drop_qpn = htobe32((uint32_t)entry->opcode << 24 | entry->pair);
    cqe->wqe_counter = htobe16(entry->index);
    uint8_t last = entry->kind << 4 | (queue->produced / queue->capacity & MLX5_CQE_OWNER_MASK);
    if (entry->status) {
        ((struct mlx5_err_cqe *)cqe)->syndrome = syndrome_of(entry->status);
        ((struct mlx5_err_cqe *)cqe)->vendor_err_synd = 0x81;
    } else {
        cqe->byte_cnt = htobe32(entry->length);
        if (entry->kind == MLX5_CQE_RESP_SEND_IMM)
            cqe->imm_inval_pkey = entry->immediate;
        cqe->app = entry->event != 0;
        if (entry->event) {
            cqe->app_op = entry->event;
            cqe->app_info = htobe16(entry->entry);
            memcpy(cqe, entry->header, sizeof entry->header);
            uint16_t stride = htobe16(entry->stride);
            memcpy(cqe->rsvd20 + 2, &stride, sizeof stride);
        }
    }
    if (entry->scattered) {
        bool small = entry->length <= 32;
        memcpy(small ? cqe : cqe - 1, entry->scattered, entry->length);
        last |= small ? MLX5_INLINE_SCATTER_32 : MLX5_INLINE_SCATTER_64;
    }
    queue->produced++;
    /* Pairs with software's read of the owner bit. */
    __atomic_store_n(&cqe->op_own, last, __ATOMIC_RELEASE);
}

void complete(struct completions *queue, struct completion entry) {
    if (queue->ring) {
        write_entry(queue, &entry);
    } else {
        RULE(queue->waiting < queue->capacity, "a completion queue has overrun");
        struct completion *kept = memcpy(NEW(struct completion), &entry, sizeof entry);
        STAILQ_INSERT_TAIL(&queue->entries, kept, link);
        __atomic_fetch_add(&queue->waiting, 1, __ATOMIC_RELAXED);
    }
    notify(queue);
}

void describe_completions(struct ibv_cq *cq, struct mlx5dv_cq *out) {
    struct completions *queue = queue_of(cq);
    if (!queue->ring) {
        RULE(!queue->waiting, "software takes over a completion queue that is in use");
        context_of(cq->context)->has_rings = rings_taken = true;
        queue->entry_size = atoi(getenv("MLX5_CQE_SIZE") ?: "64");
        queue->ring = pages((size_t)queue->capacity * queue->entry_size);
        queue->doorbell = pages(PAGE);
        for (size_t at = 1; at <= queue->capacity; at++)
            queue->ring[at * queue->entry_size - 1] = MLX5_CQE_INVALID << 4;
    }
    *out = (struct mlx5dv_cq){.buf = queue->ring, .dbrec = queue->record, .cqn = queue->number,
                              .cqe_cnt = queue->capacity, .cqe_size = queue->entry_size,
                              .cq_uar = queue->doorbell};
}

void offer_completions(struct ibv_context_ops *ops) {
    ops->poll_cq = poll_queue;
    ops->req_notify_cq = arm;
}
