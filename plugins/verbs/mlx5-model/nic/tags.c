/* Tag matching, as rdma-core's tag_matching.md describes it, on a queue with multi-packet receives.
 * The numbers of list operations and events are in no header; they are those of libmlx5. */
#include "nic.h"

enum { NOTHING, APPEND, REMOVE };
enum { HAS_COUNT = 1 << 6, WANTS_COMPLETION = 1 << 7 };
enum {
    CONSUMED = 1, FILLED, UNEXPECTED, UNTAGGED, APPENDED, REMOVED, SYNCED,
    CONSUMED_AND_FILLED = 10, CONSUMED_AND_FILLED_BY_HEADERS, ABANDONED,
};
enum { FIRST_PACKET = 1 << 29, LAST_PACKET = 1 << 30, MAX_RENDEZVOUS = 64, FEWEST_POSTED = 33 };
static const uint32_t FILLER = 1u << 31;

struct entry {
    TAILQ_ENTRY(entry) link;
    bool listed, live;
    uint64_t tag, mask;
    struct ibv_sge buffer;
};

struct tags {
    TAILQ_HEAD(, entry) list;
    uint32_t size, next, strides, stride_size;
    /* The unexpected messages that the NIC has taken, and those that software has reported. */
    uint16_t taken, reported;
    /* The ring entry whose strides are being used. */
    struct mlx5_wqe_data_seg *segments;
    uint16_t index, stride;
    struct entry entries[];
};

struct tags *new_tags(uint32_t size, uint32_t strides, uint32_t stride_size) {
    struct tags *tags = zeroes(sizeof *tags + size * sizeof *tags->entries);
    *tags = (struct tags){.size = size, .strides = strides, .stride_size = stride_size};
    TAILQ_INIT(&tags->list);
    return tags;
}

static void unlist(struct tags *tags, struct entry *entry) {
    TAILQ_REMOVE(&tags->list, entry, link);
    entry->listed = false;
}

void change_list(struct pair *pair, const struct work *work, const uint8_t *bytes, size_t length) {
    struct tags *tags = pair->receives ? pair->receives->tags : NULL;
    const struct mlx5_wqe_tm_seg *given = (const void *)bytes;
    RULE(tags && pair->ibv.state == IBV_QPS_RTS && pair->attributes.dest_qp_num == pair->number,
         "a list operation is not on a pair that is joined to itself, on a tag-matching queue");
    int operation = given->opcode >> 4;
    RULE(operation <= REMOVE && length == sizeof *given + (operation == APPEND ? 16 : 0),
         "a list operation has the code %d and %zu bytes", operation, length);
    uint16_t index = be16toh(given->index);
    RULE(index < tags->size, "a list operation names the entry %u", index);
    struct completion done = {.kind = MLX5_CQE_NO_PACKET, .event = SYNCED, .pair = pair->number,
                              .index = work->index};
    if (given->flags & HAS_COUNT) {
        uint16_t reported = be16toh(given->sw_cnt);
        RULE((uint16_t)(reported - tags->reported) <= (uint16_t)(tags->taken - tags->reported),
             "software reports %u unexpected messages, after %u and of %u", reported,
             tags->reported, tags->taken);
        tags->reported = reported;
    }
    struct entry *entry = &tags->entries[operation == APPEND ? tags->next : index];
    if (operation == APPEND) {
        RULE(!entry->listed && !tags->entries[index].listed && index != tags->next,
             "a receive is appended over an entry that is in use");
        *entry = (struct entry){.listed = true, .tag = be64toh(given->append_tag),
                                .mask = be64toh(given->append_mask),
                                .buffer = segment_of((const void *)(given + 1))};
        TAILQ_INSERT_TAIL(&tags->list, entry, link);
        tags->next = index;
        done.event = APPENDED;
    } else if (operation == REMOVE) {
        struct mlx5_tm_cqe result = {.success = htobe32(entry->listed ? MLX5_TMC_SUCCESS : 0)};
        memcpy(done.header, &result, sizeof done.header);
        if (entry->listed)
            unlist(tags, entry);
        done.event = REMOVED;
    }
    if (tags->reported == tags->taken)
        TAILQ_FOREACH(entry, &tags->list, link)
            entry->live = true;
    if (given->flags & WANTS_COMPLETION) {
        pair->reported = work->index + work->blocks;
        complete(pair->received, done);
    }
}

static uint8_t kind_of(const struct packet *packet, bool last) {
    return last && packet->opcode == MLX5_OPCODE_SEND_IMM ? MLX5_CQE_RESP_SEND_IMM
                                                          : MLX5_CQE_RESP_SEND;
}

static void ignore(struct work *work, enum ibv_wc_status status) { (void)work, (void)status; }

/* Ends a rendezvous. The read has kept the request's headers in `note`, and its entry in `index`. */
static void fetched(struct work *read, enum ibv_wc_status status) {
    if (status == IBV_WC_WR_FLUSH_ERR)
        return;
    struct pair *pair = read->owner;
    complete(pair->received, (struct completion){
        .kind = MLX5_CQE_RESP_SEND, .event = status ? ABANDONED : FILLED, .pair = pair->number,
        .entry = read->index, .length = read->length});
    if (status)
        return;
    struct work *answer = NEW(struct work);
    *answer = (struct work){.opcode = MLX5_OPCODE_SEND, .length = sizeof read->note, .then = ignore,
                            .inlined = memcpy(zeroes(sizeof read->note), read->note, sizeof read->note)};
    answer->inlined[0] = IBV_TMH_FIN;
    count("NIC rendezvous", 1);
    submit(pair, answer);
}

static enum verdict fill(struct pair *pair, struct packet *packet, size_t skipped, uint8_t event) {
    uint32_t length = packet->length - skipped;
    RULE(length <= packet->buffer.length, "a message of %u bytes matches a receive of %u", length,
         packet->buffer.length);
    memcpy(local_bytes(pair->ibv.pd, &packet->buffer, true), packet->data + skipped, length);
    struct completion done = {.kind = kind_of(packet, true), .event = event, .pair = pair->number,
                              .entry = packet->entry, .length = length,
                              .immediate = packet->immediate};
    if (event != FILLED)
        memcpy(done.header, packet->data, sizeof done.header);
    complete(pair->received, done);
    return DONE;
}

static enum verdict consume(struct pair *pair, struct packet *packet) {
    const struct ibv_tmh *header = (const void *)packet->data;
    const struct ibv_rvh *source = (const void *)(header + 1);
    bool rendezvous = header->opcode == IBV_TMH_RNDV;
    if (rendezvous && (!pair->offloads || be32toh(source->len) > packet->buffer.length))
        return fill(pair, packet, 0, CONSUMED_AND_FILLED_BY_HEADERS);
    if (!rendezvous && packet->length <= 128u << packet->mtu)
        return fill(pair, packet, sizeof *header, CONSUMED_AND_FILLED);
    struct completion taken = {.kind = MLX5_CQE_NO_PACKET, .event = CONSUMED, .pair = pair->number,
                               .entry = packet->entry};
    memcpy(taken.header, header, sizeof *header);
    complete(pair->received, taken);
    if (!rendezvous)
        return BEGUN;
    struct work *read = NEW(struct work);
    *read = (struct work){.opcode = MLX5_OPCODE_RDMA_READ, .remote = be64toh(source->va),
                          .rkey = be32toh(source->rkey), .segments = {packet->buffer}, .count = 1,
                          .index = packet->entry, .then = fetched};
    read->segments[0].length = be32toh(source->len);
    memcpy(read->note, header, sizeof read->note);
    submit(pair, read);
    return DONE;
}

/* Puts the message's next packet into a stride. */
static enum verdict scatter(struct pair *pair, struct packet *packet, bool tagged) {
    struct tags *tags = pair->receives->tags;
    uint32_t left = tags->strides - tags->stride;
    /* A message that would not fit in the rest of an entry starts the next. */
    if (tags->segments && tags->stride && !packet->offset && packet->length > left * tags->stride_size) {
        complete(pair->received, (struct completion){
            .kind = MLX5_CQE_RESP_SEND, .event = 0x7f, .pair = pair->number, .index = tags->index,
            .length = FILLER | left << 16});
        tags->segments = NULL;
        count("fillers", 1);
    }
    if (!tags->segments) {
        RULE(pair->receives->taken || be32toh(*pair->receives->record) >= FEWEST_POSTED
                 || tags->taken,
             "a tag-matching queue starts with too few receives");
        if (!(tags->segments = take_receive(pair->receives, &tags->index)))
            return ASKED;
        tags->stride = 0;
    }
    struct ibv_sge buffer = segment_of(&tags->segments[tags->stride]);
    uint32_t length = MIN(packet->length - packet->offset, 128u << packet->mtu);
    RULE(buffer.length == tags->stride_size && length <= buffer.length,
         "a stride's buffer has %u bytes", buffer.length);
    memcpy(local_bytes(pair->ibv.pd, &buffer, true), packet->data + packet->offset, length);
    bool first = !packet->offset, last = (packet->offset += length) == packet->length;
    tags->taken += tagged && first;
    complete(pair->received, (struct completion){
        .kind = kind_of(packet, last), .event = tagged ? UNEXPECTED : UNTAGGED,
        .pair = pair->number, .index = tags->index, .stride = tags->stride,
        .length = length | (first ? FIRST_PACKET : 0) | (last ? LAST_PACKET : 0),
        .immediate = packet->immediate});
    if (++tags->stride == tags->strides)
        tags->segments = NULL;
    return last ? DONE : BEGUN;
}

/* A message of several packets takes several turns, so those of different senders interleave. */
enum verdict match(struct pair *pair, struct packet *packet) {
    struct tags *tags = pair->receives->tags;
    const struct ibv_tmh *header = (const void *)packet->data;
    RULE(packet->length && header->opcode <= IBV_TMH_EAGER, "a message has no tag header");
    if (packet->buffer.length)
        return fill(pair, packet, sizeof *header, FILLED);
    bool tagged = header->opcode == IBV_TMH_EAGER || header->opcode == IBV_TMH_RNDV;
    RULE(!tagged || (packet->length >= sizeof *header && !memcmp(header->reserved, "\0\0", 3)),
         "a tag header is cut short, or its reserved bytes are not zero");
    RULE(header->opcode != IBV_TMH_RNDV || (packet->length >= 32 && packet->length <= MAX_RENDEZVOUS),
         "a rendezvous request has %u bytes", packet->length);
    struct entry *entry;
    if (tagged && !packet->offset && !breaks("tags"))
        TAILQ_FOREACH(entry, &tags->list, link)
            if (entry->live && (be64toh(header->tag) & entry->mask) == entry->tag) {
                unlist(tags, entry);
                packet->buffer = entry->buffer;
                packet->entry = entry - tags->entries;
                count("matches", 1);
                return consume(pair, packet);
            }
    return scatter(pair, packet, tagged);
}
