/* Registered memory and the NIC's own. No key is used twice, and local and remote keys differ. */
#include "nic.h"

#include <sys/mman.h>

#undef ibv_reg_mr

enum { NIC_BYTES = 128 << 10, BUCKETS = 1 << 18, LOCAL = 0x11, REMOTE = 0x77, FIRST_KEY = 0x1000 };

struct nic_memory {
    struct ibv_dm ibv;
    uint8_t *bytes;
    size_t length;
    int users;
};

static LIST_HEAD(, region) regions[BUCKETS];
static uint32_t next_key = FIRST_KEY;
static size_t nic_bytes;

static struct region *new_region(struct ibv_pd *pd, uint64_t first, void *bytes, size_t length,
                                 unsigned access) {
    RULE(access & IBV_ACCESS_LOCAL_WRITE
             || !(access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC)),
         "remote writes are allowed without local ones");
    struct region *region = NEW(struct region);
    uint32_t key = next_key++;
    *region = (struct region){.access = access, .first = first, .bytes = bytes};
    region->ibv = (struct ibv_mr){.context = pd->context, .pd = pd, .addr = (void *)first,
                                  .length = length, .lkey = key << 8 | LOCAL,
                                  .rkey = key << 8 | REMOTE};
    LIST_INSERT_HEAD(&regions[key % BUCKETS], region, link);
    adopt(pd, 1);
    count("regions", 1);
    count("registrations", 1);
    count("locked bytes", length);
    count("relaxed bytes", access & IBV_ACCESS_RELAXED_ORDERING ? length : 0);
    count("readable bytes", access & IBV_ACCESS_REMOTE_READ ? length : 0);
    return region;
}

static bool protecting;

EXPORT int ibv_fork_init(void) {
    LOCKED;
    protecting = lacks("fork");
    return 0;
}

EXPORT enum ibv_fork_status ibv_is_fork_initialized(void) {
    LOCKED;
    return protecting ? IBV_FORK_ENABLED : lacks("fork") ? IBV_FORK_DISABLED : IBV_FORK_UNNEEDED;
}

static void advise(const struct region *region, int advice) {
    size_t before = (uintptr_t)region->bytes % getpagesize();
    madvise(region->bytes - before, before + region->ibv.length, advice);
}

/* Under fork protection, a child gets no page that a region touches. */
static void withhold_regions(void) {
    struct region *region;
    for (int bucket = 0; bucket < BUCKETS; bucket++)
        LIST_FOREACH(region, &regions[bucket], link)
            advise(region, MADV_DONTFORK);
}

EXPORT struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *address, size_t length, int access) {
    if (!length || access & IBV_ACCESS_ON_DEMAND)
        return refuse(length ? EOPNOTSUPP : EINVAL);
    /* This fails where pinning would. */
    size_t before = (uintptr_t)address % getpagesize();
    int advice = access & IBV_ACCESS_LOCAL_WRITE ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
    if (madvise((char *)address - before, before + length, advice))
        return refuse(EFAULT);
    LOCKED;
    RULE(protecting || !lacks("fork"), "memory is registered without fork protection");
    struct region *region = new_region(pd, (uintptr_t)address, address, length, access);
    if (protecting)
        withhold_regions();
    return &region->ibv;
}

EXPORT int ibv_dereg_mr(struct ibv_mr *mr) {
    LOCKED;
    struct region *region = OUTER(mr, struct region, ibv);
    land_writes(region);
    count("readable bytes", region->access & IBV_ACCESS_REMOTE_READ ? -mr->length : 0);
    LIST_REMOVE(region, link);
    if (protecting) {
        advise(region, MADV_DOFORK);
        withhold_regions();
    }
    if (region->memory)
        region->memory->users--;
    adopt(mr->pd, -1);
    count("regions", -1);
    count("locked bytes", -mr->length);
    count("relaxed bytes", region->access & IBV_ACCESS_RELAXED_ORDERING ? -mr->length : 0);
    free(region);
    return 0;
}

/* The region of a key, if it still exists. The key itself must have been handed out. */
static struct region *find(uint32_t key, uint8_t kind) {
    RULE((key & 0xff) == kind && key >> 8 >= FIRST_KEY && key >> 8 < next_key,
         "%#x has never been a %s key", key, kind == LOCAL ? "local" : "remote");
    struct region *region;
    LIST_FOREACH(region, &regions[(key >> 8) % BUCKETS], link)
        if (region->ibv.lkey >> 8 == key >> 8)
            break;
    return region;
}

static uint8_t *within(const struct region *region, struct ibv_pd *pd, uint64_t address,
                       uint64_t length, unsigned access) {
    bool allowed = region && region->ibv.pd == pd && (region->access & access) == access
                   && address >= region->first && length <= region->ibv.length
                   && address - region->first <= region->ibv.length - length;
    return allowed ? region->bytes + (address - region->first) : NULL;
}

uint8_t *local_bytes(struct ibv_pd *pd, const struct ibv_sge *segment, bool writing) {
    uint8_t *bytes = within(find(segment->lkey, LOCAL), pd, segment->addr, segment->length,
                            writing ? IBV_ACCESS_LOCAL_WRITE : 0);
    RULE(bytes, "the local key %#x does not allow %s %u bytes at %#lx", segment->lkey,
         writing ? "writing" : "reading", segment->length, segment->addr);
    return bytes;
}

/* A peer may hold a key that is no longer valid, so that is an answer and not misuse. */
uint8_t *remote_bytes(struct ibv_pd *pd, uint32_t rkey, uint64_t address, uint64_t length,
                      unsigned access, bool *on_nic) {
    struct region *region = find(rkey, REMOTE);
    *on_nic = region && region->memory;
    return within(region, pd, address, length, access);
}

static int copy(struct ibv_dm *dm, uint64_t offset, void *host, size_t length, bool reading) {
    LOCKED;
    struct nic_memory *memory = OUTER(dm, struct nic_memory, ibv);
    RULE(offset + length <= memory->length && !((offset | length) % 4),
         "a copy of on-NIC memory is out of range, or not of whole 4-byte words");
    memcpy(reading ? host : memory->bytes + offset, reading ? memory->bytes + offset : host, length);
    return 0;
}

static int copy_to(struct ibv_dm *dm, uint64_t offset, const void *host, size_t length) {
    return copy(dm, offset, (void *)host, length, false);
}

static int copy_from(void *host, struct ibv_dm *dm, uint64_t offset, size_t length) {
    return copy(dm, offset, host, length, true);
}

static struct ibv_dm *allocate(struct ibv_context *context, struct ibv_alloc_dm_attr *wanted) {
    LOCKED;
    if (lacks("memory") || !wanted->length)
        return refuse(wanted->length ? EOPNOTSUPP : EINVAL);
    if (wanted->length > NIC_BYTES - nic_bytes)
        return refuse(ENOMEM);
    struct nic_memory *memory = NEW(struct nic_memory);
    memory->ibv = (struct ibv_dm){.context = context, .memcpy_to_dm = copy_to,
                                  .memcpy_from_dm = copy_from};
    memory->length = wanted->length;
    /* It holds what its last user left. */
    memory->bytes = memset(pages(memory->length), 0xa5, memory->length);
    nic_bytes += roundup(memory->length, 64);
    context_of(context)->objects++;
    return &memory->ibv;
}

static int release(struct ibv_dm *dm) {
    LOCKED;
    struct nic_memory *memory = OUTER(dm, struct nic_memory, ibv);
    RULE(!memory->users, "on-NIC memory is freed while it is registered");
    munmap(memory->bytes, memory->length);
    nic_bytes -= roundup(memory->length, 64);
    context_of(dm->context)->objects--;
    free(memory);
    return 0;
}

static struct ibv_mr *register_on_nic(struct ibv_pd *pd, struct ibv_dm *dm, uint64_t offset,
                                       size_t length, unsigned access) {
    LOCKED;
    struct nic_memory *memory = OUTER(dm, struct nic_memory, ibv);
    RULE(access & IBV_ACCESS_ZERO_BASED, "on-NIC memory is registered without being zero-based");
    RULE(dm->context == pd->context && offset + length <= memory->length,
         "on-NIC memory is registered past its end, or in another context");
    struct region *region = new_region(pd, 0, memory->bytes + offset, length, access);
    region->memory = memory;
    memory->users++;
    return &region->ibv;
}

void describe_memory(struct ibv_dm *dm, struct mlx5dv_dm *out) {
    struct nic_memory *memory = OUTER(dm, struct nic_memory, ibv);
    out->buf = memory->bytes;
    out->length = memory->length;
    out->comp_mask = 0;
}

void offer_memory(struct verbs_context *verbs) {
    verbs->alloc_dm = allocate;
    verbs->free_dm = release;
    verbs->reg_dm_mr = register_on_nic;
}
