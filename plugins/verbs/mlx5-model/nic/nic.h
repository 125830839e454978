/* A model of a ConnectX NIC, loaded in place of libibverbs.so.1 and libmlx5.so.1. Every layout
 * comes from the vendor's headers, so nothing here shares a definition with the plugin.
 *
 * Each process has its own part of the NIC: a thread that watches doorbells and serves packets,
 * and a socket on which the other parts reach it. One lock guards all of it. */
#ifndef NIC_H
#define NIC_H

#define _GNU_SOURCE
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/queue.h>
#include <unistd.h>

#pragma GCC visibility push(hidden)

enum {
    PAGE = 4096,
    /* A queue pair's number is its process's number, then this many bits. */
    PAIR_BITS = 12,
    /* The most bytes that cross the socket at once. */
    CHUNK = 65536,
    BLOCK = MLX5_SEND_WQE_BB,
    BLUEFLAME = 256,
    MAX_SEGMENTS = 8,
    MAX_READS = 16,
};

#define EXPORT __attribute__((visibility("default")))
#define NEW(type) ((type *)zeroes(sizeof(type)))
#define OUTER(pointer, type, field) ((type *)((char *)(pointer) - offsetof(type, field)))
/* Ends the process unless the caller of the NIC kept a rule. */
#define RULE(kept, ...) ((kept) ? (void)0 : misuse(__VA_ARGS__))
/* Holds the lock until the end of the block. */
#define LOCKED __attribute__((cleanup(unlock), unused)) int locked = lock()

struct device {
    struct ibv_device ibv;
    bool ethernet;
    uint16_t lid;
    enum ibv_mtu mtu;
    uint8_t gid[16];
};

struct event {
    STAILQ_ENTRY(event) link;
    struct ibv_async_event ibv;
};

struct context {
    struct device *device;
    int objects;
    bool has_rings;
    struct ibv_pd *domain;
    STAILQ_HEAD(, event) events;
    struct verbs_context verbs;
};

struct domain {
    struct ibv_pd ibv;
    int users;
};

struct region {
    struct ibv_mr ibv;
    LIST_ENTRY(region) link;
    unsigned access;
    /* The address of its first byte in work requests, and where that byte is. */
    uint64_t first;
    uint8_t *bytes;
    struct nic_memory *memory;
};

/* What happened, in neither of the two forms in which software can read it. */
struct completion {
    STAILQ_ENTRY(completion) link;
    uint64_t wr_id;
    enum ibv_wc_status status;
    /* MLX5_CQE_*, and for a request MLX5_OPCODE_*. */
    uint8_t kind, opcode;
    uint32_t pair, length, immediate, sequence;
    uint16_t index;
    /* Bytes that travel in the entry instead of the buffer. */
    const void *scattered;
    /* Tag matching: the event, the list entry or the stride, and the bytes that start the entry. */
    uint8_t event;
    uint16_t entry, stride;
    uint8_t header[16];
};

struct completions {
    struct ibv_cq ibv;
    LIST_ENTRY(completions) link, in_channel;
    int users;
    uint32_t number, capacity, waiting, events, taken, acknowledged;
    bool armed;
    STAILQ_HEAD(, completion) entries;
    /* Set once software has taken the ring over. */
    uint8_t *ring, *doorbell;
    uint32_t entry_size, produced;
    __be32 record[2];
};

struct receives {
    struct ibv_srq ibv;
    int users;
    uint8_t *ring;
    __be32 *record;
    uint32_t count, stride;
    /* The NIC's place, and the entries that it has taken. */
    uint32_t next;
    uint16_t taken;
    /* The library's free list, unless software has taken the ring over. */
    bool direct;
    uint32_t head, tail;
    uint64_t *wr_ids;
    struct tags *tags;
};

struct work {
    STAILQ_ENTRY(work) link;
    uint64_t wr_id, remote, compare, swap, key;
    uint8_t opcode;
    bool signalled, fenced;
    uint32_t immediate, rkey, target, length, sent, sequence;
    struct ibv_sge segments[MAX_SEGMENTS];
    int count;
    /* These bytes come before the segments'. */
    uint8_t *inlined;
    uint32_t inlined_length;
    /* From a ring: where it lies, and the bytes that must stay there. */
    uint16_t index, blocks;
    uint8_t *copy;
    /* The NIC's own request, for a rendezvous: what follows its end. */
    void (*then)(struct work *, enum ibv_wc_status);
    struct pair *owner;
    uint8_t note[32];
};

enum transport { RELIABLE, DATAGRAM, INITIATOR, TARGET };

struct pair {
    struct ibv_qp ibv;
    LIST_ENTRY(pair) link;
    enum transport transport;
    struct device *device;
    struct completions *sent, *received;
    /* A datagram pair owns its queue. */
    struct receives *receives;
    struct ibv_qp_cap cap;
    struct ibv_qp_attr attributes;
    uint32_t number, epoch;
    uint64_t key;
    /* The NIC uses its send side for rendezvous. */
    bool offloads;

    STAILQ_HEAD(, work) works;
    struct work *unsent;
    uint32_t posted, reaped, flying, flying_bytes, flying_reads, flying_to;
    /* When its unanswered packets count as lost; zero for never. */
    uint64_t deadline;

    bool direct, shares_doorbell;
    uint8_t *ring, *doorbell;
    __be32 *record;
    uint32_t blocks;
    uint16_t fetched, reported;

    /* A target's initiators whose connections have failed. */
    uint32_t refused[64];
};

/* A request stays ASKED while it cannot be served, and is BEGUN while it needs more turns. */
enum verdict { ASKED, BEGUN, DONE, NO_ACCESS, INVALID, NO_ANSWER };

struct packet {
    TAILQ_ENTRY(packet) link;
    /* The responder's own notes on a message that it has begun. */
    uint32_t offset;
    struct ibv_sge buffer;
    uint16_t entry;

    enum verdict verdict;
    enum transport transport;
    uint8_t opcode, mtu;
    bool ethernet, opens, last;
    uint32_t source, target, epoch, psn, immediate, rkey, position, length, carried;
    uint64_t key, remote, compare, swap;
    uint8_t data[];
};

/* device.c */
__attribute__((noreturn, format(printf, 1, 2))) void misuse(const char *format, ...);
int lock(void);
void unlock(int *);
void *zeroes(size_t size);
void *pages(size_t size);
void *refuse(int error);
bool lacks(const char *feature);
bool breaks(const char *feature);
void count(const char *name, long change);
struct context *context_of(struct ibv_context *);
void adopt(struct ibv_pd *, int change);
void raise_event(struct ibv_qp *, enum ibv_event_type);
bool resolves(void);
void check_path(const struct device *, const struct ibv_ah_attr *);
void check_vector(const struct device *, const struct mlx5_wqe_av *);
const struct mlx5_wqe_av *vector_of(struct ibv_ah *);

/* memory.c */
void offer_memory(struct verbs_context *);
uint8_t *local_bytes(struct ibv_pd *, const struct ibv_sge *, bool writing);
uint8_t *remote_bytes(struct ibv_pd *, uint32_t rkey, uint64_t address, uint64_t length,
                      unsigned access, bool *on_nic);
void describe_memory(struct ibv_dm *, struct mlx5dv_dm *);

/* posted.c */
void post_write(const struct device *, void *place, const void *bytes, size_t length);
/* Lands the device's writes that take the same way as an access to `place`. */
void push_writes(const struct device *, const void *place);
void land_writes(const struct region *);

/* completions.c */
/* Until software has taken a ring over, there is no doorbell to look for. */
extern bool rings_taken;
void offer_completions(struct ibv_context_ops *);
void complete(struct completions *, struct completion);
void forget_completions(struct completions *, struct pair *);
bool scatters(const struct completions *, uint32_t length);
bool watch_completions(void);
struct completions *find_completions(uint32_t number);
void describe_completions(struct ibv_cq *, struct mlx5dv_cq *);

/* receives.c */
void offer_receives(struct ibv_context_ops *);
struct receives *new_receives(struct ibv_pd *, uint32_t entries);
void free_receives(struct receives *);
void empty_receives(struct receives *);
struct mlx5_wqe_data_seg *take_receive(struct receives *, uint16_t *index);
void recycle_receive(struct receives *, uint16_t index);
struct ibv_sge segment_of(const struct mlx5_wqe_data_seg *);
void describe_receives(struct ibv_srq *, struct mlx5dv_srq *);

/* pairs.c */
LIST_HEAD(pairs, pair);
extern struct pairs pairs;
struct pair *find_pair(uint32_t number);
struct pair *new_pair(struct ibv_pd *, enum transport, struct completions *sent,
                      struct completions *received, struct receives *);
extern const int STEPS[][3];
int modify_pair(struct pair *, const struct ibv_qp_attr *, int mask);
void free_pair(struct pair *);

/* requester.c */
void offer_posting(struct ibv_context_ops *);
void submit(struct pair *, struct work *);
void take_answer(const struct packet *);
void free_work(struct work *);
void fail_pair(struct pair *, enum ibv_wc_status);
void drop_works(struct pair *);
void process_gone(uint32_t process);
bool watch_deadlines(void);

/* direct.c */
void check_untouched(const struct pair *, const struct work *);
bool watch_doorbells(bool *rang);

/* responder.c */
void take_request(struct packet *);
void take_datagram(struct packet *);
bool serve(bool *worked);

/* tags.c */
struct tags *new_tags(uint32_t size, uint32_t strides, uint32_t stride_size);
void change_list(struct pair *, const struct work *, const uint8_t *segments, size_t length);
enum verdict match(struct pair *, struct packet *);

/* wire.c */
uint32_t join_fabric(void);
void wake_nic(void);
void transmit(uint32_t pair, struct packet *);
uint64_t now(void);

#pragma GCC visibility pop
#endif
