/* Active messages, whose handler calls back into its worker. */
#include "suite.h"

typedef struct {
    block_t in;
    size_t length;
    bool done;
} inbox_t;

static void on_message(memlane_worker_t *self, const memlane_active_message_t *message, void *argument) {
    inbox_t *inbox = argument;
    memlane_message_t held, again;
    memlane_request_t request;
    CHECK(self == worker && message->source == peer && message->length == inbox->length);
    CHECK(message->header_length == 4 && memcmp(message->header, "head", 4) == 0);
    CHECK(!message->data == (inbox->length == LARGE));
    if (message->data) {
        OK(memlane_allocation_write(inbox->in.allocation, 0, message->data, message->length));
    } else {
        OK(memlane_active_hold(self, &held));
        FAILS(memlane_active_hold(self, &again), INVALID_ARGUMENT, "already held");
        OK(memlane_message_receive(self, held, inbox->in.address, inbox->length, NULL, &request));
        finish(request);
    }
    FAILS(memlane_worker_destroy(self), INVALID_ARGUMENT, "callback");
    OK(memlane_active_set_handler(self, 9, NULL, NULL));
    inbox->done = true;
}

static bool is_done(memlane_worker_t *self, void *inbox) { return (void)self, ((inbox_t *)inbox)->done; }

void test_active(void) {
    static const char header[MEMLANE_ACTIVE_MAX_HEADER + 1];
    block_t out = block(LARGE, rank);
    memlane_request_t request;
    memlane_message_t held;
    for (size_t length = SMALL; length <= LARGE; length += LARGE - SMALL) {
        inbox_t inbox = {.in = block(length, 100), .length = length};
        OK(memlane_active_send(worker, peer, 9, "head", 4, out.address, length, NULL, &request));
        barrier();
        OK(memlane_active_set_handler(worker, 9, on_message, &inbox));
        OK(memlane_worker_wait_until(worker, is_done, &inbox, PATIENCE));
        finish(request);
        CHECK(holds(inbox.in, 0, length, !rank));
        discard(inbox.in);
    }
    FAILS(memlane_active_hold(worker, &held), INVALID_ARGUMENT, "handler");
    FAILS(memlane_active_send(worker, peer, 9, header, sizeof header, NULL, 0, NULL, &request), LIMIT, "header");
    discard(out);
}
