/* The harness of the cases that call libfabric directly. One thread drives all their endpoints. */
#pragma once
#include <rdma/fi_atomic.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include "check.h"

#define API FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION)
#define CONTEXT(number) ((void *)(uintptr_t)(number))

/* The status of an injection, which is repeated while it is refused. */
#define REPEATED(call, meanwhile) \
    ({ \
        ssize_t status_; \
        while ((status_ = (call)) == -FI_EAGAIN) meanwhile; \
        status_; \
    })
#define RETRIED(call) REPEATED(call, progress())
/* The same where another thread drives the other side. */
#define RETRIED_ALONE(call) REPEATED(call, usleep(10))

/* Defines a case, which runs if an argument is the start of its name. */
#define CASE(name) \
    static void name(void); \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); } \
    static void name(void)

typedef struct {
    uint64_t bind_flags, tx_flags;
    /* Zero gives FI_THREAD_DOMAIN. */
    enum fi_threading threading;
    bool has_two_queues;
    enum fi_cq_format format;
    /* The room for the endpoint's name; zero asks the provider. */
    size_t name_room;
} options_t;

/* An endpoint in a domain of its own. */
typedef struct {
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *av;
    /* With two queues, the second one gets what is transmitted. */
    struct fid_cq *cq, *sent;
    struct fid_cntr *sends, *receives, *reads, *writes;
    struct fid_ep *ep;
    char name[4096];
    size_t name_length;
} side_t;

/* `open_pair` opens them, and both vectors then have A at 0 and B at 1. */
extern side_t a, b;
enum { A, B };
/* The context of their endpoints. */
enum { ENDPOINT = 0x7e57 };

void add_case(const char *name, void (*run)(void));
struct fi_info *new_hints(void);
void open_side(side_t *side, options_t options);
void close_side(side_t *side);
void open_pair(options_t options);
fi_addr_t insert(side_t *side, const char *name);
/* Another endpoint of A's domain. */
struct fid_ep *sibling(void);
struct fid_mr *expose(side_t *side, void *memory, size_t length, uint64_t access);

/* Lets both sides of the pair work, and takes no entry. */
void progress(void);
/* The next entry, which must be a success, or this error, with this context. */
struct fi_cq_tagged_entry success(side_t *side, int context);
struct fi_cq_err_entry failure(side_t *side, int context, int code);
void expect_nothing(side_t *side);
/* Only this side works meanwhile. */
void expect_nothing_alone(side_t *side);
