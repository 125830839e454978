/* Receive queues: rings of entries that each name the next. The NIC reads ahead, so the entry
 * after the last that was posted must be linked, and must not be one that the NIC holds. */
#include "nic.h"

enum { STRIDE = 32 };

static struct mlx5_wqe_srq_next_seg *entry_at(const struct receives *queue, uint32_t index) {
    return (void *)(queue->ring + (size_t)index * queue->stride);
}

struct ibv_sge segment_of(const struct mlx5_wqe_data_seg *segment) {
    RULE(segment->byte_count, "a data segment has the length 0, which means 2 GiB");
    return (struct ibv_sge){be64toh(segment->addr), be32toh(segment->byte_count),
                            be32toh(segment->lkey)};
}

void empty_receives(struct receives *queue) {
    for (uint32_t index = 0; index < queue->count; index++)
        entry_at(queue, index)->next_wqe_index = htobe16((index + 1) % queue->count);
    *queue->record = queue->next = queue->taken = queue->head = 0;
    queue->tail = queue->count - 1;
}

struct receives *new_receives(struct ibv_pd *pd, uint32_t entries) {
    struct receives *queue = NEW(struct receives);
    for (queue->count = 1; queue->count <= entries;)
        queue->count *= 2;
    queue->ibv = (struct ibv_srq){.context = pd->context, .pd = pd};
    queue->stride = STRIDE;
    queue->ring = zeroes(queue->count * STRIDE);
    queue->wr_ids = zeroes(queue->count * sizeof *queue->wr_ids);
    queue->record = NEW(__be32);
    empty_receives(queue);
    adopt(pd, 1);
    return queue;
}

void free_receives(struct receives *queue) {
    adopt(queue->ibv.pd, -1);
    free(queue->ring);
    free(queue->wr_ids);
    free(queue->record);
    free(queue);
}

EXPORT struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *wanted) {
    LOCKED;
    if (wanted->attr.max_wr > 32767 || wanted->attr.max_sge != 1)
        return refuse(EINVAL);
    struct receives *queue = new_receives(pd, wanted->attr.max_wr);
    wanted->attr.max_wr = queue->count - 1;
    return &queue->ibv;
}

EXPORT int ibv_destroy_srq(struct ibv_srq *srq) {
    LOCKED;
    struct receives *queue = OUTER(srq, struct receives, ibv);
    RULE(!queue->users, "a receive queue is destroyed before its queue pairs");
    free_receives(queue);
    return 0;
}

static int post(struct receives *queue, const struct ibv_recv_wr *request) {
    RULE(!queue->direct, "the library posts to a receive queue that software has taken over");
    for (; request; request = request->next) {
        RULE(queue->head != queue->tail, "a receive queue has overrun");
        RULE(request->num_sge == 1, "a receive has %d segments", request->num_sge);
        struct mlx5_wqe_srq_next_seg *entry = entry_at(queue, queue->head);
        const struct ibv_sge *segment = request->sg_list;
        local_bytes(queue->ibv.pd, segment, true);
        mlx5dv_set_data_seg((void *)(entry + 1), segment->length, segment->lkey, segment->addr);
        queue->wr_ids[queue->head] = request->wr_id;
        queue->head = be16toh(entry->next_wqe_index);
        *queue->record = htobe32((be32toh(*queue->record) + 1) & 0xffff);
    }
    return 0;
}

static int post_shared(struct ibv_srq *srq, struct ibv_recv_wr *first, struct ibv_recv_wr **bad) {
    (void)bad;
    LOCKED;
    return post(OUTER(srq, struct receives, ibv), first);
}

static int post_own(struct ibv_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **bad) {
    (void)bad;
    LOCKED;
    struct pair *pair = OUTER(qp, struct pair, ibv);
    RULE(pair->transport == DATAGRAM, "a receive is posted to a pair without a queue of its own");
    RULE(qp->state != IBV_QPS_RESET, "a receive is posted in the state RESET");
    return post(pair->receives, first);
}

void recycle_receive(struct receives *queue, uint16_t index) {
    entry_at(queue, queue->tail)->next_wqe_index = htobe16(index);
    queue->tail = index;
}

/* The data segments of the oldest entry, or null if none is posted. */
struct mlx5_wqe_data_seg *take_receive(struct receives *queue, uint16_t *index) {
    /* Pairs with software's barrier between the entries and the record. */
    uint16_t posted = be32toh(__atomic_load_n(queue->record, __ATOMIC_ACQUIRE)) - queue->taken;
    RULE(posted < queue->count, "a receive queue has overrun");
    if (!posted)
        return NULL;
    struct mlx5_wqe_srq_next_seg *entry = entry_at(queue, *index = queue->next);
    queue->next = be16toh(entry->next_wqe_index);
    RULE(queue->next < queue->count && queue->next != *index, "a receive's link leads nowhere");
    queue->taken++;
    return (void *)(entry + 1);
}

void describe_receives(struct ibv_srq *srq, struct mlx5dv_srq *out) {
    struct receives *queue = OUTER(srq, struct receives, ibv);
    queue->direct = true;
    *out = (struct mlx5dv_srq){.buf = queue->ring, .dbrec = queue->record, .stride = queue->stride,
                               .head = queue->head, .tail = queue->tail};
}

void offer_receives(struct ibv_context_ops *ops) {
    ops->post_srq_recv = post_shared;
    ops->post_recv = post_own;
}
