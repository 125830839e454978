/* A libfabric provider for tests. It carries its traffic over `tcp`, demands at once the strictest
 * modes of cxi, efa, opx and psm3, and aborts the process when one is not kept.
 *
 *   FI_CONTEXT2, FI_ASYNC_IOV     it writes to each context, and checks it and the iovec at the end
 *   FI_MR_LOCAL, FI_MR_HMEM       every local buffer needs a descriptor with the right access
 *   FI_MR_ENDPOINT                a region must be bound and enabled, and closed before its endpoint
 *   FI_MR_VIRT_ADDR, _ALLOCATED   peers use virtual addresses
 *   FI_MR_PROV_KEY                where the hints allow it; otherwise keys have 32 bits
 *   Limits                        8 KiB messages and transfers, 8 operations and 24 receives at a time
 *   Order                         none: each batch of completions comes reversed
 *
 * NAME is its name. With ONE_SIDED, a thread serves RMA as a NIC would. With TRAP, it dies of an
 * illegal instruction when an endpoint is opened. With MUTE, it reports no failed operation. With
 * NICS, it has two domains on a PCI bus. It reaches emulated CUDA memory through a dma-buf, and counts
 * that in the file STRICT_HMEM_LOG.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/providers/fi_prov.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#ifndef LONGEST
#define LONGEST 8192
#endif
#define SENDS 8
#define RECEIVES 24
#define MODES (FI_CONTEXT2 | FI_ASYNC_IOV)
#define MR_MODES (FI_MR_LOCAL | FI_MR_HMEM | FI_MR_ENDPOINT | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED)
#define REQUIRE(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, NAME ": the caller broke `%s`\n", #condition), abort()))

/* Each real object gets copies of its tables, with some entries replaced. These are the real ones. */
static struct fi_ops ep_base, mr_base;
static struct fi_ops_fabric fabric_ops;
static struct fi_ops_domain domain_ops;
static struct fi_ops_mr mr_ops;
static struct fi_ops_cq cq_ops;
static struct fi_ops_msg msg_ops;
static struct fi_ops_rma rma_ops;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

#define REPLACE(table, real, ...)           \
  do {                                      \
    static __typeof__(real) own;            \
    pthread_mutex_lock(&lock);              \
    if (!own.size) own = real = *(table), __VA_ARGS__; \
    pthread_mutex_unlock(&lock);            \
    (table) = &own;                         \
  } while (0)

/* An endpoint's `context` points to this. */
struct counts {
  int sends, receives, regions;
};

/* A region's descriptor. */
struct region {
  char *start, *alias;
  size_t length;
  uint64_t access;
  struct counts *endpoint;
  bool is_enabled;
};

/* What is kept in an operation's context. */
struct operation {
  struct operation *self;
  int *count;
  const struct iovec *iov;
  struct iovec copy;
  char filler[sizeof(struct fi_context2) - 40];
};

/* Checks and records an operation, and gives the range that the CPU can use. */
static bool start(struct fid_ep *ep, void *context, const struct iovec *iov, void **desc, size_t count,
                  uint64_t access, struct iovec *usable) {
  struct counts *counts = ep->fid.context;
  REQUIRE(context && count == 1 && iov->iov_len <= LONGEST && desc && *desc);
  struct region *region = *desc;
  REQUIRE(region->is_enabled && region->endpoint == counts && (region->access & access));
  size_t offset = (char *)iov->iov_base - region->start;
  REQUIRE(offset <= region->length && iov->iov_len <= region->length - offset);
  int *pending = access == FI_RECV ? &counts->receives : &counts->sends;
  if (*pending == (access == FI_RECV ? RECEIVES : SENDS)) return false;
  ++*pending;
  memset(context, 0xa5, sizeof(struct fi_context2));
  *(struct operation *)context = (struct operation){context, pending, iov, *iov, {0}};
  *usable = (struct iovec){(region->alias ? region->alias : region->start) + offset, iov->iov_len};
  return true;
}

static void finish(struct operation *operation) {
  REQUIRE(operation->self == operation && !memcmp(operation->iov, &operation->copy, sizeof operation->copy));
  --*operation->count;
  memset(operation, 0x5a, sizeof *operation);
}

#define POST(name, type, real, access)                                                          \
  static ssize_t name(struct fid_ep *ep, const struct type *given, uint64_t flags) {            \
    struct type message = *given;                                                               \
    struct iovec usable;                                                                        \
    if (!start(ep, given->context, given->msg_iov, given->desc, given->iov_count, access, &usable)) \
      return -FI_EAGAIN;                                                                        \
    message.msg_iov = &usable, message.desc = NULL;                                             \
    ssize_t result = real(ep, &message, flags);                                                 \
    if (result) finish(given->context);                                                         \
    return result && MUTED ? -FI_EAGAIN : result;                                               \
  }

#ifdef MUTE
#define MUTED true
#else
#define MUTED false
#endif
POST(post_send, fi_msg, msg_ops.sendmsg, FI_SEND)
POST(post_receive, fi_msg, msg_ops.recvmsg, FI_RECV)
POST(post_read, fi_msg_rma, rma_ops.readmsg, FI_READ)
POST(post_write, fi_msg_rma, rma_ops.writemsg, FI_WRITE)

static ssize_t read_error(struct fid_cq *cq, struct fi_cq_err_entry *entry, uint64_t flags) {
  ssize_t count = cq_ops.readerr(cq, entry, flags);
  if (count == 1 && entry->op_context) finish(entry->op_context);
  return count;
}

static ssize_t read_entries(struct fid_cq *cq, void *room, size_t limit) {
  struct fi_cq_msg_entry *entries = room;
  ssize_t count = cq_ops.read(cq, room, limit);
  if (MUTED && count == -FI_EAVAIL) return read_error(cq, &(struct fi_cq_err_entry){0}, 0), -FI_EAGAIN;
  for (ssize_t i = 0; i < count; i++) finish(entries[i].op_context);
  for (ssize_t i = 0; i < count / 2; i++) {
    struct fi_cq_msg_entry first = entries[i];
    entries[i] = entries[count - 1 - i], entries[count - 1 - i] = first;
  }
  return count;
}

static struct region *region_of(struct fid *mr) { return ((struct fid_mr *)mr)->mem_desc; }

static int bind_region(struct fid *mr, struct fid *ep, uint64_t flags) {
  REQUIRE(ep->fclass == FI_CLASS_EP && !flags && !region_of(mr)->endpoint);
  (region_of(mr)->endpoint = ep->context)->regions++;
  return 0;
}

static int enable_region(struct fid *mr, int command, void *argument) {
  REQUIRE(command == FI_ENABLE && !argument && region_of(mr)->endpoint);
  region_of(mr)->is_enabled = true;
  return 0;
}

static int close_region(struct fid *mr) {
  struct region *region = region_of(mr);
  int result = mr_base.close(mr);
  if (region->endpoint) region->endpoint->regions--;
  size_t skew = (uintptr_t)region->alias % 4096;
  if (region->alias) munmap(region->alias - skew, region->length + skew);
  free(region);
  return result;
}

static char *map_device_memory(const struct fi_mr_attr *attr) {
  void *cuda = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  REQUIRE(attr->iface == FI_HMEM_CUDA && attr->device.cuda == 0 && cuda);
  int (*export)(int *, uintptr_t, size_t, int, unsigned long long) = dlsym(cuda, "cuMemGetHandleForAddressRange");
  uintptr_t address = (uintptr_t)attr->mr_iov->iov_base, skew = address % 4096;
  size_t length = (attr->mr_iov->iov_len + skew + 4095) / 4096 * 4096;
  int fd;
  if (export(&fd, address - skew, length, 1, 0)) return NULL;
  char *alias = mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, fd, lseek(fd, 0, SEEK_CUR));
  close(fd);
  if (alias == MAP_FAILED) return NULL;
  const char *log = getenv("STRICT_HMEM_LOG");
  if (log && (fd = open(log, O_WRONLY | O_CREAT | O_APPEND, 0600)) >= 0) dprintf(fd, "%zu\n", length), close(fd);
  return alias + skew;
}

static int register_region(struct fid *domain, const struct fi_mr_attr *given, uint64_t flags, struct fid_mr **mr) {
  static _Atomic uint64_t next_key = 1ULL << 40;
  REQUIRE(given->iov_count == 1 && !given->offset && !flags);
  struct region *region = calloc(1, sizeof *region);
  *region = (struct region){given->mr_iov->iov_base, NULL, given->mr_iov->iov_len, given->access, NULL, false};
  struct iovec range = *given->mr_iov;
  struct fi_mr_attr attr = {.mr_iov = &range, .iov_count = 1, .access = given->access | FI_REMOTE_READ};
  attr.requested_key = domain->context ? next_key++ : given->requested_key;
  REQUIRE(domain->context || attr.requested_key <= UINT32_MAX);
  if (given->iface != FI_HMEM_SYSTEM) {
    if (!(range.iov_base = region->alias = map_device_memory(given))) return free(region), -FI_EINVAL;
    attr.offset = region->alias - region->start;
  }
  int result = mr_ops.regattr(domain, &attr, 0, mr);
  if (result) return free(region), result;
  (*mr)->mem_desc = region;
  REPLACE((*mr)->fid.ops, mr_base, own.bind = bind_region, own.control = enable_region, own.close = close_region);
  return 0;
}

static int close_endpoint(struct fid *ep) {
  struct counts *counts = ep->context;
  REQUIRE(counts->regions == 0);
  int result = ep_base.close(ep);
  free(counts);
  return result;
}

/* The real provider's entry for loopback. */
static struct fi_info *inner(void) {
  struct fi_info *hints = fi_allocinfo(), *info = NULL;
  hints->caps = FI_MSG | FI_RMA, hints->ep_attr->type = FI_EP_RDM, hints->addr_format = FI_SOCKADDR_IN;
  hints->fabric_attr->prov_name = strdup("tcp"), hints->domain_attr->name = strdup("lo");
#ifdef ONE_SIDED
  hints->domain_attr->data_progress = FI_PROGRESS_AUTO, hints->domain_attr->threading = FI_THREAD_SAFE;
#else
  hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
#endif
  REQUIRE(!fi_getinfo(FI_VERSION(1, 15), NULL, NULL, 0, hints, &info));
  fi_freeinfo(hints), fi_freeinfo(info->next);
  info->next = NULL, info->domain_attr->mr_mode = FI_MR_VIRT_ADDR;
  return info;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *given, struct fid_ep **ep, void *context) {
#ifdef TRAP
  raise(SIGILL);
#endif
  REQUIRE((given->mode & MODES) == MODES && !context);
  struct fi_info *info = inner();
  int result = domain_ops.endpoint(domain, info, ep, calloc(1, sizeof(struct counts)));
  fi_freeinfo(info);
  if (result) return result;
  REPLACE((*ep)->fid.ops, ep_base, own.close = close_endpoint);
  REPLACE((*ep)->msg, msg_ops, own = (struct fi_ops_msg){.size = sizeof own, .sendmsg = post_send, .recvmsg = post_receive});
  REPLACE((*ep)->rma, rma_ops, own = (struct fi_ops_rma){.size = sizeof own, .readmsg = post_read, .writemsg = post_write});
  return 0;
}

static int open_queue(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq, void *context) {
  REQUIRE(attr->format == FI_CQ_FORMAT_MSG && attr->wait_obj == FI_WAIT_NONE);
#ifdef ONE_SIDED
  /* A counter that is waited for without an epoll set makes the real provider start its thread. */
  struct fid_cntr *counter;
  REQUIRE(!fi_cntr_open(domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_POLLFD}, &counter, NULL));
  fi_close(&counter->fid);
#endif
  int result = domain_ops.cq_open(domain, attr, cq, context);
  if (!result) REPLACE((*cq)->ops, cq_ops, own.read = read_entries, own.readerr = read_error);
  return result;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *given, struct fid_domain **domain, void *context) {
  REQUIRE(!context);
  struct fi_info *info = inner();
  /* A domain's context is not null if the provider makes the keys. */
  int result = fabric_ops.domain(fabric, info, domain, given->domain_attr->mr_mode & FI_MR_PROV_KEY ? fabric : NULL);
  fi_freeinfo(info);
  if (result) return result;
  REPLACE((*domain)->ops, domain_ops, own.endpoint = open_endpoint, own.cq_open = open_queue);
  REPLACE((*domain)->mr, mr_ops, own = (struct fi_ops_mr){.size = sizeof own, .regattr = register_region});
  return 0;
}

static int open_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context) {
  REQUIRE(!strcmp(attr->prov_name, NAME));
  struct fi_info *info = inner();
  int result = fi_fabric(info->fabric_attr, fabric, context);
  fi_freeinfo(info);
  if (!result) REPLACE((*fabric)->ops, fabric_ops, own.domain = open_domain);
  return result;
}

#ifdef NICS
/* They are static, so a copy is the same object. */
static int close_nic(struct fid *nic) { return (void)nic, 0; }

static int copy_nic(struct fid *nic, int command, void *copy) {
  return command == FI_DUP ? (*(struct fid **)copy = nic, 0) : -FI_ENOSYS;
}

static void place(struct fi_info *info, int number) {
  static struct fi_ops ops = {.size = sizeof ops, .close = close_nic, .control = copy_nic};
  static struct fi_bus_attr buses[] = {{FI_BUS_PCI, {{0xab, 0xc0, 0x1e, 7}}}, {FI_BUS_PCI, {{0xab, 0xc1, 0x1e, 7}}}};
  static struct fid_nic nics[] = {{.fid = {FI_CLASS_NIC, NULL, &ops}, .bus_attr = &buses[0]},
                                  {.fid = {FI_CLASS_NIC, NULL, &ops}, .bus_attr = &buses[1]}};
  if (info->nic) fi_close(&info->nic->fid);
  free(info->domain_attr->name);
  info->nic = &nics[number], info->domain_attr->name = strdup(number ? "nic1" : "nic0");
}
#endif

static int get_info(uint32_t version, const char *node, const char *service, uint64_t flags,
                    const struct fi_info *hints, struct fi_info **out) {
  (void)version, (void)node, (void)service;
  if (flags || !hints || !hints->fabric_attr->prov_name || (hints->mode & MODES) != MODES ||
      (hints->domain_attr->mr_mode & MR_MODES) != MR_MODES || hints->tx_attr->msg_order)
    return -FI_ENODATA;
  struct fi_info *info = *out = inner();
  int own_keys = hints->domain_attr->mr_mode & FI_MR_PROV_KEY;
  info->caps = hints->caps, info->mode = MODES;
  info->domain_attr->mr_mode = MR_MODES | own_keys, info->domain_attr->mr_key_size = own_keys ? 8 : 4;
  info->ep_attr->max_msg_size = LONGEST, info->tx_attr->size = SENDS, info->rx_attr->size = RECEIVES;
  info->tx_attr->inject_size = 0, info->tx_attr->msg_order = info->rx_attr->msg_order = 0;
  free(info->fabric_attr->prov_name);
  info->fabric_attr->prov_name = NULL;
#ifdef NICS
  info->next = fi_dupinfo(info);
  place(info, 0), place(info->next, 1);
#endif
  return 0;
}

struct fi_provider *fi_prov_ini(void) {
  static struct fi_provider provider = {
      .version = 1, .fi_version = FI_VERSION(1, 15), .name = NAME, .getinfo = get_info, .fabric = open_fabric};
  return &provider;
}
