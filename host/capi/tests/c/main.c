/* `suite LANE KIND` calls every function of memlane.h between two processes. */
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "suite.h"

int rank;
const char *lane, *kind;
memlane_context_t *context;
memlane_worker_t *worker;
memlane_endpoint_t peer;
static int side_channel;

void fail(const char *file, int line, const char *text) {
    fprintf(stderr, "rank %d: %s:%d: %s\n  last error: %s\n", rank, file, line, text, memlane_last_error());
    _exit(1);
}

void swap(const void *mine, void *theirs, size_t length) {
    CHECK(send(side_channel, mine, length, MSG_NOSIGNAL) == (ssize_t)length);
    for (size_t done = 0; done < length;) {
        ssize_t count = recv(side_channel, (char *)theirs + done, length - done, MSG_DONTWAIT);
        CHECK(count > 0 || (count < 0 && errno == EAGAIN));
        done += count > 0 ? (size_t)count : 0;
        CHECK(!worker || memlane_worker_progress(worker) >= 0);
        sched_yield();
    }
}

void barrier(void) {
    char byte = 0;
    swap(&byte, &byte, 1);
}

memlane_worker_t *join(uint64_t flags, memlane_endpoint_t *endpoint) {
    memlane_worker_params_t params = {.size = sizeof params, .flags = flags};
    memlane_worker_t *made;
    const void *address;
    size_t length;
    char padded[4096] = {0};
    OK(memlane_worker_create(context, &params, &made));
    OK(memlane_worker_address(made, &address, &length));
    CHECK(length <= sizeof padded);
    memcpy(padded, address, length);
    swap(padded, padded, sizeof padded);
    OK(memlane_connect(made, padded, sizeof padded, endpoint));
    OK(memlane_endpoint_address(made, *endpoint, &address, &length));
    CHECK(length > 0 && memcmp(address, padded, length) == 0);
    return made;
}

memlane_completion_t finish(memlane_request_t request) {
    memlane_completion_t completion = {.size = sizeof completion};
    OK(memlane_request_wait(worker, request, PATIENCE, &completion));
    OK(completion.status);
    return completion;
}

static char pattern(size_t index) { return (char)(index * 31 + index / 251); }

block_t block(size_t length, unsigned seed) {
    memlane_alloc_params_t params = {.size = sizeof params, .kind = kind};
    memlane_allocation_t *allocation;
    void *address;
    char *bytes = calloc(length, 1);
    for (size_t i = 0; i < length; i++) bytes[i] = pattern(seed + i);
    OK(memlane_allocation_create(context, length, &params, &address, &allocation));
    OK(memlane_allocation_write(allocation, 0, bytes, length));
    free(bytes);
    return (block_t){allocation, address};
}

bool holds(block_t block, size_t offset, size_t length, size_t seed) {
    char *bytes = malloc(length);
    size_t same = 0;
    OK(memlane_allocation_read(block.allocation, offset, bytes, length));
    while (same < length && bytes[same] == pattern(seed + same)) same++;
    free(bytes);
    return same == length;
}

void discard(block_t block) { OK(memlane_allocation_destroy(block.allocation)); }

int main(int argc, char **argv) {
    int sockets[2], status;
    CHECK(argc == 3 && socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) == 0);
    lane = argv[1], kind = argv[2];
    pid_t child = fork();
    CHECK(child >= 0);
    rank = child == 0;
    side_channel = sockets[rank];
    close(sockets[!rank]);

    char transports[64];
    bool on_host = strcmp(kind, "host") == 0;
    snprintf(transports, sizeof transports, "transports=%s,%s", lane, on_host ? "self" : kind);
    const char *settings[] = {transports, "eager_limit=4k", NULL};
    memlane_context_params_t params = {.size = sizeof params, .settings = settings};
    OK(memlane_context_create(&params, &context));
    worker = join(0, &peer);

    void (*const parts[])(void) = {test_arguments, test_tagged,  test_active,  test_one_sided,
                                   test_completions, test_threads, test_reports, test_groups, test_limits,
                                   test_forks, test_endpoints};
    for (size_t i = 0; i < sizeof parts / sizeof *parts; i++) {
        parts[i]();
        barrier();
    }

    OK(memlane_context_destroy(context));
    CHECK(memlane_worker_progress(worker) >= 0);
    OK(memlane_worker_destroy(worker));
    if (rank == 0) {
        CHECK(waitpid(child, &status, 0) == child && status == 0);
        puts("passed");
    }
    return 0;
}
