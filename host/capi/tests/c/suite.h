/* What the parts of the C suite share. Two processes run every part in step, as rank 0 and rank 1. */
#ifndef SUITE_H
#define SUITE_H

#include <memlane.h>
#include <stdlib.h>
#include <string.h>

#define PATIENCE INT64_C(60000000000)
#define SMALL ((size_t)24)
#define LARGE ((size_t)600001)

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define OK(call) CHECK((call) == MEMLANE_OK)
/* The call must give this error, with `words` in its message. */
#define FAILS(call, error, words) CHECK((call) == MEMLANE_ERROR_##error && strstr(memlane_last_error(), words))

extern int rank;
extern const char *lane, *kind;
extern memlane_context_t *context;
extern memlane_worker_t *worker;
extern memlane_endpoint_t peer;

_Noreturn void fail(const char *file, int line, const char *text);

/* Swaps `length` bytes with the other process, outside Memlane, while `worker` makes progress. */
void swap(const void *mine, void *theirs, size_t length);
void barrier(void);
/* A new worker, and its endpoint for the one that the other process makes in the same call. */
memlane_worker_t *join(uint64_t flags, memlane_endpoint_t *endpoint);
/* Waits for a request of `worker`, which must succeed. */
memlane_completion_t finish(memlane_request_t request);

/* Memory of the kind under test. Byte `i` of the pattern depends on `seed + i`. */
typedef struct {
    memlane_allocation_t *allocation;
    char *address;
} block_t;
block_t block(size_t length, unsigned seed);
bool holds(block_t block, size_t offset, size_t length, size_t seed);
void discard(block_t block);

void test_arguments(void);
void test_limits(void);
void test_reports(void);
void test_tagged(void);
void test_active(void);
void test_one_sided(void);
void test_completions(void);
void test_threads(void);
void test_groups(void);
void test_forks(void);
void test_endpoints(void);

#endif
