/* The small-message path alone, for counting its instructions under callgrind.
 *
 *     steps tagged|active MESSAGES
 *
 * Two workers of one process exchange 8 bytes over shared memory, so nothing ever waits. Only
 * `counted` is measured. */
#include <memlane.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static memlane_worker_t *workers[2];
static memlane_endpoint_t endpoints[2];
static uint64_t outgoing, incoming;

static inline void succeed(memlane_status_t status) {
    if (status < 0) fprintf(stderr, "%s\n", memlane_last_error()), exit(1);
}

static void on_active(memlane_worker_t *worker, const memlane_active_message_t *message, void *argument) {
    (void)worker, (void)argument;
    memcpy(&incoming, message->data, sizeof incoming);
}

/* Progress on both sides serves the first messages, which have to wait for the connection. */
static inline void pass(int from, bool is_active, bool is_first) {
    memlane_request_t send, receive = MEMLANE_REQUEST_DONE;
    outgoing++;
    if (is_active) {
        succeed(memlane_active_send(workers[from], endpoints[from], 1, NULL, 0, &outgoing, 8, NULL, &send));
    } else {
        succeed(memlane_receive(workers[!from], MEMLANE_ANY_SOURCE, 7, MEMLANE_EXACT_TAG, &incoming, 8, NULL, &receive));
        succeed(memlane_send(workers[from], endpoints[from], 7, &outgoing, 8, NULL, &send));
    }
    while (incoming != outgoing) {
        succeed(memlane_worker_progress(workers[!from]));
        if (is_first) succeed(memlane_worker_progress(workers[from]));
    }
    if (receive != MEMLANE_REQUEST_DONE) succeed(memlane_request_wait(workers[!from], receive, MEMLANE_FOREVER, NULL));
    if (send != MEMLANE_REQUEST_DONE) succeed(memlane_request_wait(workers[from], send, MEMLANE_FOREVER, NULL));
}

__attribute__((noinline)) void counted(bool is_active, long messages) {
    for (long i = 0; i < messages; i++) pass(i & 1, is_active, false);
}

int main(int argc, char **argv) {
    memlane_context_t *context;
    if (argc != 3) return 2;
    bool is_active = !strcmp(argv[1], "active");
    succeed(memlane_context_create(NULL, &context));
    for (int i = 0; i < 2; i++) {
        succeed(memlane_worker_create(context, NULL, &workers[i]));
        succeed(memlane_active_set_handler(workers[i], 1, on_active, NULL));
    }
    for (int i = 0; i < 2; i++) {
        const void *address;
        size_t length;
        succeed(memlane_worker_address(workers[!i], &address, &length));
        succeed(memlane_connect(workers[i], address, length, &endpoints[i]));
    }
    for (int i = 0; i < 4000; i++) pass(i & 1, is_active, true);
    counted(is_active, atol(argv[2]));
    return 0;
}
