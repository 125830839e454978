/* The ways to learn that a request has ended, and what a small message costs in allocations. */
#include <poll.h>

#include "suite.h"

void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
static _Thread_local volatile unsigned allocations;
void *malloc(size_t size) { return allocations++, __libc_malloc(size); }
void *calloc(size_t count, size_t size) { return allocations++, __libc_calloc(count, size); }
void *realloc(void *old, size_t size) { return allocations++, __libc_realloc(old, size); }

static uint64_t word;

static memlane_request_t expect(uint64_t tag) {
    memlane_request_t request;
    OK(memlane_receive(worker, peer, tag, MEMLANE_EXACT_TAG, &word, sizeof word, NULL, &request));
    return request;
}

static void say(uint64_t tag) {
    memlane_request_t request;
    OK(memlane_send(worker, peer, tag, &tag, sizeof tag, NULL, &request));
    if (request != MEMLANE_REQUEST_DONE) finish(request);
}

static void time_out_and_cancel(void) {
    memlane_request_t request = expect(20);
    bool pending, cancelled;
    FAILS(memlane_request_wait(worker, request, 1000, NULL), TIMED_OUT, "pending");
    OK(memlane_request_is_pending(worker, request, &pending));
    OK(memlane_request_cancel(worker, request, &cancelled));
    CHECK(pending && cancelled);
    OK(memlane_request_is_pending(worker, request, &pending));
    CHECK(!pending && memlane_request_test(worker, request, NULL) == MEMLANE_ERROR_CANCELLED);
    OK(memlane_request_test(worker, MEMLANE_REQUEST_DONE, NULL));
}

static void on_first(memlane_worker_t *self, const memlane_completion_t *completion, void *argument) {
    CHECK(completion->status == MEMLANE_OK && completion->argument == argument && word == 21);
    OK(memlane_request_enqueue(self, expect(22), argument));
    say(22);
}

static void callback_and_queue(void) {
    memlane_completion_t completion = {.size = sizeof completion};
    CHECK(memlane_queue_poll(worker, &completion) == MEMLANE_EMPTY);
    FAILS(memlane_queue_wait(worker, 0, &completion), TIMED_OUT, "empty");
    OK(memlane_request_on_complete(worker, expect(21), on_first, &word));
    say(21);
    OK(memlane_queue_wait(worker, PATIENCE, &completion));
    CHECK(completion.tag == 22 && completion.argument == &word && word == 22);

    memlane_request_t request = expect(23);
    OK(memlane_request_cancel(worker, request, NULL));
    OK(memlane_request_enqueue(worker, request, NULL));
    OK(memlane_queue_poll(worker, &completion));
    CHECK(completion.status == MEMLANE_ERROR_CANCELLED);
}

static void on_posted(memlane_worker_t *self, const memlane_completion_t *completion, void *argument) {
    FAILS(memlane_worker_destroy(self), INVALID_ARGUMENT, "its own callback");
    *(memlane_completion_t *)argument = *completion;
}

static bool has_result(memlane_worker_t *self, void *argument) {
    (void)self;
    return ((memlane_completion_t *)argument)->size != 0;
}

static void callback_at_posting(void) {
    memlane_options_t hint = {.size = sizeof hint, .flags = MEMLANE_OP_HOST_MEMORY};
    memlane_request_t request;
    FAILS(memlane_receive_with_callback(worker, peer, 26, MEMLANE_EXACT_TAG, &word, sizeof word, NULL, NULL, NULL, NULL),
          INVALID_ARGUMENT, "callback");
    for (int round = 0; round < 4; round++) {
        memlane_completion_t seen = {0};
        const bool cancels = round >= 2;
        const uint64_t tag = cancels ? 27 : 26;
        OK(memlane_receive_with_callback(worker, peer, tag, MEMLANE_EXACT_TAG, &word, sizeof word, round % 2 ? &hint : NULL,
                                         on_posted, &seen, cancels ? &request : NULL));
        if (cancels) OK(memlane_request_cancel(worker, request, NULL));
        else say(tag);
        OK(memlane_worker_wait_until(worker, has_result, &seen, PATIENCE));
        CHECK(seen.argument == &seen && seen.status == (cancels ? MEMLANE_ERROR_CANCELLED : MEMLANE_OK));
        CHECK(cancels || (seen.tag == 26 && seen.source == peer && seen.length == sizeof word && word == 26));
    }
}

static void sleep_on_the_descriptor(void) {
    struct pollfd wakeup = {.events = POLLIN};
    memlane_request_t request = expect(24);
    OK(memlane_worker_wakeup_fd(worker, &wakeup.fd));
    if (rank == 0) poll(NULL, 0, 20), say(24);
    while (memlane_request_test(worker, request, NULL) == MEMLANE_PENDING) {
        if (memlane_worker_arm(worker) == MEMLANE_OK) CHECK(poll(&wakeup, 1, 60000) == 1);
        CHECK(memlane_worker_progress(worker) >= 0);
    }
    CHECK(word == 24);
    if (rank == 1) say(24);
    OK(memlane_worker_wake(worker));
    CHECK(poll(&wakeup, 1, 0) == 1);
    OK(memlane_worker_wait(worker, PATIENCE));
}

/* Messages to oneself pass through the same calls, and no lane's housekeeping gets in the way. */
static void small_messages_allocate_nothing(void) {
    const void *address;
    size_t length;
    memlane_endpoint_t myself;
    memlane_request_t send, receive;
    memlane_options_t hint = {.size = sizeof hint, .flags = MEMLANE_OP_HOST_MEMORY};
    OK(memlane_worker_address(worker, &address, &length));
    OK(memlane_connect(worker, address, length, &myself));
    unsigned rounds_that_allocated = 0;
    for (uint64_t round = 0; round < 1000; round++) {
        unsigned before = allocations;
        OK(memlane_receive(worker, myself, 25, MEMLANE_EXACT_TAG, &word, sizeof word, &hint, &receive));
        OK(memlane_send(worker, myself, 25, &round, sizeof round, &hint, &send));
        finish(send);
        CHECK(finish(receive).length == sizeof word && word == round);
        rounds_that_allocated += allocations != before;
    }
    CHECK(rounds_that_allocated < 50);
    unsigned before = allocations;
    CHECK(memlane_worker_progress(NULL) < 0 && allocations != before);
}

void test_completions(void) {
    time_out_and_cancel();
    callback_and_queue();
    callback_at_posting();
    sleep_on_the_descriptor();
    small_messages_allocate_nothing();
}
