/* A new kind of memory, `vault_1_0`, that the CPU cannot touch: its addresses fault, and its bytes live
 * in an anonymous file. The Memory table tells the host which pointers are ours, and the Copier
 * table moves bytes in and out. With those two, vault_1_0 buffers cross every transport.
 *
 *   cc -shared -fPIC -I PREFIX/include vault_1_0.c -o libmemlane_vault_1_0.so
 *   MEMLANE_PLUGIN_PATH=. memlane perf --pair -t tag_bw -s 1M -m vault_1_0 --verify
 */
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <memlane_plugin.h>

typedef memlane_plugin_status_t status_t;
typedef const memlane_plugin_host_table_t host_t;

/* Allocations belong to the process, not to one of its contexts. */
static struct block { struct block *next; uint64_t base, length, identity; int fd; } *blocks;
static uint64_t last_identity;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* The host's structs may be shorter or longer than ours; both start with their size. */
#define OUTPUT(target, value) \
  memcpy(&(target)->size + 1, &(value).size + 1, ((target)->size < sizeof(value) ? (target)->size : sizeof(value)) - 8)

static status_t fail(host_t *host, status_t status, const char *cause) {
  host->set_error(host->host, cause);
  return status;
}

/* A copy of the block that holds `address`; its length is zero if there is none. */
static struct block find(uint64_t address) {
  struct block found = {0};
  pthread_mutex_lock(&lock);
  for (struct block *block = blocks; block; block = block->next)
    if (address - block->base < block->length) found = *block;
  pthread_mutex_unlock(&lock);
  return found;
}

static status_t kind(void *host, uint32_t index, memlane_plugin_kind_info_t *info) {
  (void)host;
  if (index > 0) return MEMLANE_PLUGIN_NOT_FOUND;
  memlane_plugin_kind_info_t ours = {.name = {"vault_1_0"}};
  OUTPUT(info, ours);
  return MEMLANE_PLUGIN_OK;
}

static status_t classify(void *host, uint64_t address, uint64_t length, memlane_plugin_allocation_t *allocation) {
  (void)host, (void)length;
  struct block block = find(address);
  if (!block.length) return MEMLANE_PLUGIN_NOT_FOUND;
  memlane_plugin_allocation_t ours = {.identity = block.identity, .base = block.base, .length = block.length};
  OUTPUT(allocation, ours);
  return MEMLANE_PLUGIN_OK;
}

static status_t describe(void *host, memlane_plugin_region_t *region) {
  (void)host;
  region->context = 1;
  memcpy(region->device, "the one vault_1_0...", sizeof region->device);
  return MEMLANE_PLUGIN_OK;
}

static status_t allocate(void *host, uint32_t kind, uint32_t device, uint64_t length, uint64_t *address) {
  if (kind != 0 || (device != 0 && device != MEMLANE_PLUGIN_CURRENT_DEVICE))
    return fail(host, MEMLANE_PLUGIN_NOT_FOUND, "there is only one vault_1_0");
  struct block *block = malloc(sizeof *block);
  int fd = memfd_create("vault_1_0", MFD_CLOEXEC);
  void *base = MAP_FAILED;
  if (block && fd >= 0 && !ftruncate(fd, length)) base = mmap(NULL, length, PROT_NONE, MAP_SHARED, fd, 0);
  if (base == MAP_FAILED) {
    if (fd >= 0) close(fd);
    free(block);
    return fail(host, MEMLANE_PLUGIN_NO_MEMORY, "the vault_1_0 has no room for an allocation of this length");
  }
  *address = (uintptr_t)base;
  pthread_mutex_lock(&lock);
  /* Addresses are reused, identities never. */
  *block = (struct block){blocks, *address, length, ++last_identity, fd};
  blocks = block;
  pthread_mutex_unlock(&lock);
  return MEMLANE_PLUGIN_OK;
}

static status_t release(void *host, const memlane_plugin_region_t *region) {
  pthread_mutex_lock(&lock);
  struct block **place = &blocks;
  while (*place && (*place)->base != region->base) place = &(*place)->next;
  struct block *block = *place;
  if (block) *place = block->next;
  pthread_mutex_unlock(&lock);
  if (!block) return fail(host, MEMLANE_PLUGIN_INVALID, "this is not a vault_1_0 allocation");
  munmap((void *)(uintptr_t)block->base, block->length);
  close(block->fd);
  free(block);
  return MEMLANE_PLUGIN_OK;
}

static status_t copier_info(void *host, memlane_plugin_copier_info_t *info) {
  (void)host;
  /* A direction with no bandwidth is not offered, and the host goes through its own memory. */
  memlane_plugin_copier_info_t ours = {.flags = MEMLANE_PLUGIN_COPIER_BY_CPU, .lane = {"vault_1_0_copy"},
                                       .latency_ns = {500, 500}, .bandwidth = {4000000000, 4000000000}};
  OUTPUT(info, ours);
  return MEMLANE_PLUGIN_OK;
}

static status_t accepts(void *host, const memlane_plugin_region_t *region) {
  (void)host;
  return strcmp((const char *)region->kind.text, "vault_1_0") ? MEMLANE_PLUGIN_UNSUPPORTED : MEMLANE_PLUGIN_OK;
}

/* Copies are done when `copy` returns, so a queue has no state of its own. */
static status_t open_queue(void *host, const memlane_plugin_region_t *region, void **queue) {
  (void)region;
  *queue = host;
  return MEMLANE_PLUGIN_OK;
}

static void close_queue(void *queue) { (void)queue; }

static status_t poll_queue(void *queue, uint64_t *completed) {
  (void)queue;
  *completed = 0;
  return MEMLANE_PLUGIN_OK;
}

static status_t copy(void *host, const memlane_plugin_copy_params_t *params) {
  int unknown = params->direction > MEMLANE_PLUGIN_COPY_FROM_DEVICE || params->rows > 1;
  for (size_t at = sizeof *params; at < params->size; at++) unknown |= ((const uint8_t *)params)[at];
  if (unknown) return fail(host, MEMLANE_PLUGIN_UNSUPPORTED, "the vault_1_0 does not offer this kind of copy");
  int inward = params->direction == MEMLANE_PLUGIN_COPY_TO_DEVICE;
  uint64_t inside = inward ? params->destination : params->source;
  char *outside = (char *)(uintptr_t)(inward ? params->source : params->destination);
  struct block block = find(inside);
  if (!block.length || params->width > block.base + block.length - inside)
    return fail(host, MEMLANE_PLUGIN_INVALID, "the copy is not inside one vault_1_0 allocation");
  for (uint64_t done = 0; done < params->width;) {
    off_t offset = inside - block.base + done;
    ssize_t moved = inward ? pwrite(block.fd, outside + done, params->width - done, offset)
                           : pread(block.fd, outside + done, params->width - done, offset);
    if (moved > 0) done += moved;
    else if (moved == 0 || errno != EINTR) return fail(host, MEMLANE_PLUGIN_DEVICE, "the vault_1_0's file failed");
  }
  return MEMLANE_PLUGIN_OK;
}

/* The host's table is all the state that an instance needs. */
static status_t open_plugin(host_t *host, void **instance) {
  *instance = (void *)host;
  return MEMLANE_PLUGIN_OK;
}

static const memlane_plugin_memory_table_t memory = {
    .size = sizeof memory, .kind = kind, .classify = classify, .describe = describe,
    .allocate = allocate, .free = release};

static const memlane_plugin_copier_table_t copier = {
    .size = sizeof copier, .info = copier_info, .accepts = accepts, .open = open_queue,
    .close = close_queue, .copy = copy, .poll = poll_queue};

static const memlane_plugin_table_t table = {
    .size = sizeof table, .open = open_plugin, .memory = &memory, .copier = &copier};

MEMLANE_PLUGIN_EXPORT(vault_1_0, "1.0.0", "table=memory\nlane=vault_1_0_copy\n", table);
