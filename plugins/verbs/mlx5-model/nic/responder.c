/* The receiving side. A message that finds no buffer waits here, with all that its sender sent
 * after it, which is what endless receiver-not-ready retries come to. */
#include "nic.h"

enum { ROUTE_HEADER = 40, MAX_BLOCKED = 1024 };

static TAILQ_HEAD(, packet) inbox = TAILQ_HEAD_INITIALIZER(inbox);

void take_request(struct packet *packet) { TAILQ_INSERT_TAIL(&inbox, packet, link); }

static enum verdict receive(struct pair *pair, struct packet *packet) {
    push_writes(pair->device, NULL);
    if (pair->receives->tags)
        return match(pair, packet);
    uint16_t index;
    struct mlx5_wqe_data_seg *posted = take_receive(pair->receives, &index);
    if (!posted)
        return pair->transport == DATAGRAM ? DONE : ASKED;
    struct ibv_sge buffer = segment_of(posted);
    uint32_t skipped = pair->transport == DATAGRAM ? ROUTE_HEADER : 0;
    uint8_t *bytes = local_bytes(pair->ibv.pd, &buffer, true);
    RULE(skipped + packet->length <= buffer.length, "a message of %u bytes meets a buffer of %u",
         packet->length, buffer.length);
    RULE(pair->receives->direct == !!pair->received->ring,
         "only one of a receive queue and its completion queue is taken over");
    bool scattered = scatters(pair->received, packet->length) && !skipped;
    if (!scattered)
        memcpy(bytes + skipped, packet->data, packet->length);
    complete(pair->received, (struct completion){
        .kind = packet->opcode == MLX5_OPCODE_SEND ? MLX5_CQE_RESP_SEND : MLX5_CQE_RESP_SEND_IMM,
        .wr_id = pair->receives->wr_ids[index], .pair = pair->number, .index = index,
        .length = skipped + packet->length, .immediate = packet->immediate,
        .scattered = scattered ? packet->data : NULL});
    return DONE;
}

static enum verdict access_memory(struct pair *pair, const struct packet *packet,
                                  struct packet *answer) {
    unsigned access = packet->opcode == MLX5_OPCODE_RDMA_WRITE  ? IBV_ACCESS_REMOTE_WRITE
                      : packet->opcode == MLX5_OPCODE_RDMA_READ ? IBV_ACCESS_REMOTE_READ
                                                                : IBV_ACCESS_REMOTE_ATOMIC;
    if (!(pair->attributes.qp_access_flags & access))
        return NO_ACCESS;
    if (!packet->length)
        return DONE;
    bool on_nic;
    uint8_t *bytes = remote_bytes(pair->ibv.pd, packet->rkey, packet->remote, packet->length,
                                  access, &on_nic);
    if (!bytes)
        return NO_ACCESS;
    if (access == IBV_ACCESS_REMOTE_WRITE) {
        post_write(pair->device, bytes, packet->data, packet->length);
        return DONE;
    }
    push_writes(pair->device, bytes);
    memcpy(answer->data, bytes, answer->carried = packet->length);
    if (access == IBV_ACCESS_REMOTE_ATOMIC && !(on_nic && breaks("memory"))) {
        /* Atomic only among this NIC's own, as on hardware. */
        uint64_t word = *(uint64_t *)bytes, sum = word + packet->swap;
        if (packet->opcode == MLX5_OPCODE_ATOMIC_FA)
            post_write(pair->device, bytes, &sum, sizeof sum);
        else if (word == packet->compare)
            post_write(pair->device, bytes, &packet->swap, sizeof packet->swap);
        count("on-NIC atomics", on_nic);
    }
    return DONE;
}

/* The target's note of that initiator's failed connection, or for zero a free one. */
static uint32_t *refusal(struct pair *pair, uint32_t source) {
    for (size_t at = 0; at < sizeof pair->refused / sizeof *pair->refused; at++)
        if (pair->refused[at] == source)
            return &pair->refused[at];
    return NULL;
}

static bool listens(struct pair *pair, const struct packet *packet) {
    if (!pair || pair->ibv.state < IBV_QPS_RTR || pair->ibv.state == IBV_QPS_ERR
        || pair->device->ethernet != packet->ethernet)
        return false;
    if (packet->transport == DATAGRAM)
        return pair->transport == DATAGRAM && packet->key == pair->attributes.qkey;
    if (packet->transport == RELIABLE)
        return pair->transport == RELIABLE && packet->source == pair->attributes.dest_qp_num;
    if (pair->transport != TARGET)
        return false;
    RULE(packet->key == pair->key, "an initiator has the wrong key for its target");
    uint32_t *refused = refusal(pair, packet->source);
    if (refused && packet->opens)
        *refused = 0;
    return !refused || packet->opens;
}

static uint32_t silenced;

EXPORT void mlx5_model_silence(bool silent) {
    LOCKED;
    struct pair *pair;
    LIST_FOREACH(pair, &pairs, link)
        if (pair->transport == TARGET)
            break;
    silenced = silent ? pair->number : 0;
}

static bool starving;

EXPORT void mlx5_model_starve(bool starves) {
    LOCKED;
    starving = starves;
    wake_nic();
}

static int loss = -1;

EXPORT void mlx5_model_lose(int percent) {
    LOCKED;
    loss = percent;
}

static bool is_lost(void) {
    static unsigned seed = 1;
    if (loss < 0)
        loss = atoi(getenv("MLX5_MODEL_LOSS") ?: "0");
    return rand_r(&seed) % 100 < loss;
}

static enum verdict judge(struct packet *packet, struct packet *answer) {
    if (packet->target == silenced)
        return ASKED;
    struct pair *pair = find_pair(packet->target);
    if (!listens(pair, packet) || (packet->transport == DATAGRAM && is_lost()))
        return NO_ANSWER;
    RULE(packet->mtu == pair->attributes.path_mtu, "the two ends of a connection differ in MTU");
    RULE(pair->transport != RELIABLE || packet->psn == (pair->attributes.rq_psn & 0xffffff),
         "the two ends of a connection differ in their packet numbers");
    bool sends = packet->opcode == MLX5_OPCODE_SEND || packet->opcode == MLX5_OPCODE_SEND_IMM;
    if (starving && sends && pair->transport != DATAGRAM)
        return ASKED;
    enum verdict verdict = pair->transport == TARGET && breaks("dc") ? INVALID
                           : sends ? receive(pair, packet)
                                   : access_memory(pair, packet, answer);
    if (verdict == DONE) {
        pair->attributes.rq_psn++;
    } else if (verdict > DONE && pair->transport == TARGET) {
        *(refusal(pair, 0) ?: pair->refused) = packet->source;
    } else if (verdict > DONE) {
        fail_pair(pair, IBV_WC_WR_FLUSH_ERR);
        /* The library knows nothing of a pair that a firmware command has made. */
        if (!pair->receives->tags)
            raise_event(&pair->ibv,
                        verdict == INVALID ? IBV_EVENT_QP_REQ_ERR : IBV_EVENT_QP_ACCESS_ERR);
    }
    return verdict;
}

/* It never waits, and gets no answer. */
void take_datagram(struct packet *packet) { judge(packet, NULL); }

/* Gives each sender's oldest packets a turn. True if some are left. */
bool serve(bool *worked) {
    static struct packet *answer;
    answer = answer ?: zeroes(sizeof *answer + CHUNK);
    uint32_t blocked[MAX_BLOCKED], number = 0;
    for (struct packet *packet = TAILQ_FIRST(&inbox), *next; packet; packet = next) {
        next = TAILQ_NEXT(packet, link);
        bool behind = number == MAX_BLOCKED;
        for (uint32_t at = 0; at < number; at++)
            behind |= blocked[at] == packet->source;
        if (behind)
            continue;
        *answer = *packet;
        answer->carried = 0;
        answer->verdict = judge(packet, answer);
        *worked |= answer->verdict != ASKED;
        if (answer->verdict < DONE) {
            blocked[number++] = packet->source;
            continue;
        }
        if (packet->transport != DATAGRAM)
            transmit(packet->source, answer);
        TAILQ_REMOVE(&inbox, packet, link);
        free(packet);
    }
    return !TAILQ_EMPTY(&inbox);
}
