/* The small-message path alone, for counting its instructions under callgrind.
 *
 *     steps polled|callback|unexpected|second|active BYTES MESSAGES
 *
 * Two workers of one process exchange messages over shared memory, so nothing ever waits. Only
 * `counted` is measured. LIBRARY names the header that has one library's calls. */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TAG = 7, OTHER_TAG = 9, HANDLER = 1, WARM_UP = 4000, MAX_BYTES = 4096 };

static uint64_t outgoing[MAX_BYTES / 8], incoming[MAX_BYTES / 8], never[2];
static size_t bytes;
/* Set by a callback or a handler. */
static bool has_arrived;

static void fail(const char *cause) { fprintf(stderr, "%s\n", cause), exit(1); }

#include LIBRARY

enum style { POLLED, CALLBACK, UNEXPECTED, SECOND, ACTIVE, STYLES };

/* The first messages wait for the connection, which takes the progress of both sides. */
static inline unsigned advance(int from, bool is_first) {
    if (is_first) progress(from);
    return progress(!from);
}

static inline __attribute__((always_inline)) void pass(enum style style, int from, bool is_first) {
    request_t send, receive;
    outgoing[0]++;
    has_arrived = false;
    if (style == ACTIVE) {
        send = start_active(from);
        while (!has_arrived) advance(from, is_first);
    } else if (style == CALLBACK) {
        start_receive_with_callback(!from);
        send = start_send(from);
        while (!has_arrived) advance(from, is_first);
    } else if (style == UNEXPECTED) {
        send = start_send(from);
        while (!advance(from, is_first)) continue;
        receive = start_receive(!from, TAG, incoming, bytes);
        while (!has_ended(!from, receive)) advance(from, is_first);
    } else {
        receive = start_receive(!from, TAG, incoming, bytes);
        send = start_send(from);
        do advance(from, is_first);
        while (!has_ended(!from, receive));
    }
    while (!has_ended(from, send)) progress(from);
    if (incoming[0] != outgoing[0]) fail("the wrong bytes arrived");
}

#define REPEAT(style) \
    case style: \
        for (long i = 0; i < messages; i++) pass(style, i & 1, false); \
        break;

__attribute__((noinline)) void counted(enum style style, long messages) {
    switch (style) {
        REPEAT(CALLBACK) REPEAT(UNEXPECTED) REPEAT(ACTIVE)
    default:
        for (long i = 0; i < messages; i++) pass(POLLED, i & 1, false);
    }
}

int main(int argc, char **argv) {
    static const char *names[STYLES] = {"polled", "callback", "unexpected", "second", "active"};
    enum style style = POLLED;
    while (argc == 4 && style < STYLES && strcmp(argv[1], names[style])) style++;
    if (argc != 4 || style == STYLES) return 2;
    bytes = strtoul(argv[2], NULL, 10);
    if (bytes < 8 || bytes > MAX_BYTES) return 2;
    open_library();
    for (int i = 0; i < WARM_UP; i++) pass(POLLED, i & 1, true);
    for (int i = 0; i < 2 && style == SECOND; i++) start_receive(i, OTHER_TAG, &never[i], 8);
    for (int i = 0; i < WARM_UP; i++) pass(style, i & 1, true);
    counted(style, atol(argv[3]));
    /* UCX would complain of the receives that are still posted. */
    _Exit(0);
}
