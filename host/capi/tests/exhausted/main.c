/* `exhausted LANE`: the application takes all the memory that RLIMIT_AS allows, and goes on calling. */
#include <memlane.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__LINE__, #condition))
#define OK(call) CHECK((call) == MEMLANE_OK)
#define REFUSED(status) CHECK((status) == MEMLANE_ERROR_NO_MEMORY && strstr(memlane_last_error(), "RLIMIT_AS"))

enum { MOST = 1 << 20, LARGE = 300000 };

static memlane_context_t *context;
static memlane_worker_t *near, *far;
static memlane_request_t requests[MOST];
static char sent[LARGE], received[LARGE];
static void *hoard;

static void fail(int line, const char *text) {
    fprintf(stderr, "line %d: %s\n  last error: %s\n", line, text, memlane_last_error());
    _exit(1);
}

static void take_all_memory(void) {
    for (size_t size = 1 << 24; size >= sizeof hoard; size = size > 1024 ? size / 2 : size - 8)
        for (void **block; (block = malloc(size)); hoard = block) *block = hoard;
}

static void free_all_memory(void) {
    for (void *next; hoard; hoard = next) next = *(void **)hoard, free(hoard);
}

static memlane_status_t connect_far(memlane_endpoint_t *endpoint) {
    const void *address;
    size_t length;
    OK(memlane_worker_address(far, &address, &length));
    return memlane_connect(near, address, length, endpoint);
}

static void finish(memlane_worker_t *worker, memlane_request_t request) {
    memlane_status_t status;
    while ((status = memlane_request_test(worker, request, NULL)) == MEMLANE_PENDING)
        CHECK(memlane_worker_progress(near) >= 0 && memlane_worker_progress(far) >= 0);
    OK(status);
}

static void pass(memlane_endpoint_t endpoint, size_t length) {
    memlane_request_t send, receive;
    memset(sent, ~*received, length);
    OK(memlane_send(near, endpoint, 0, sent, length, NULL, &send));
    OK(memlane_receive(far, 0, 0, MEMLANE_EXACT_TAG, received, length, NULL, &receive));
    finish(far, receive), finish(near, send);
    CHECK(memcmp(sent, received, length) == 0);
}

/* Posts receives until `most` or a refusal. Each has its tag, from 1. */
static size_t post_receives(size_t count, size_t most) {
    memlane_status_t status = MEMLANE_OK;
    while (count < most && !(status = memlane_receive(far, 0, count + 1, MEMLANE_EXACT_TAG, NULL, 0, NULL, &requests[count])))
        count++;
    if (status) REFUSED(status);
    return count;
}

int main(int argc, char **argv) {
    char transports[64];
    const char *settings[] = {transports, NULL};
    memlane_context_params_t params = {.size = sizeof params, .settings = settings};
    memlane_completion_t completion = {.size = sizeof completion};
    memlane_endpoint_t endpoint;
    memlane_worker_t *third;
    memlane_request_t send;
    memlane_status_t status;
    memlane_mem_t mem;
    void *address;
    CHECK(argc == 2 && setrlimit(RLIMIT_AS, &(struct rlimit){400 << 20, 400 << 20}) == 0);
    snprintf(transports, sizeof transports, "transports=%s", argv[1]);

    take_all_memory();
    REFUSED(memlane_context_create(&params, &context));
    free_all_memory();
    OK(memlane_context_create(&params, &context));
    OK(memlane_worker_create(context, NULL, &near));
    OK(memlane_worker_create(context, NULL, &far));
    OK(connect_far(&endpoint));
    pass(endpoint, 8);
    usleep(20000);
    pass(endpoint, LARGE);
    size_t count = post_receives(0, 100000);
    CHECK(count == 100000);

    /* What is new is refused, and ordinary traffic goes on, however often the application takes the rest. */
    for (int round = 0; round < 100; round++) {
        take_all_memory();
        REFUSED(memlane_worker_create(context, NULL, &third));
        REFUSED(memlane_mem_alloc(near, 1 << 26, NULL, &address, &mem));
        pass(endpoint, round % 2 ? 8 : LARGE);
    }
    while ((status = memlane_mem_register(near, sent, 8, &mem)) == MEMLANE_OK) {}
    REFUSED(status);
    count = post_receives(count, MOST);
    CHECK(count < MOST);

    /* What was admitted completes, although its tables have yet to grow. */
    for (size_t tag = count; tag > 0; tag--) {
        if (tag % 1000 == 0) take_all_memory();
        OK(memlane_request_detach(far, requests[tag - 1]));
    }
    for (size_t tag = count; tag > 0; tag--) {
        OK(memlane_send(near, endpoint, tag, "", 0, NULL, &send));
        finish(near, send);
    }
    pass(endpoint, 8);
    CHECK(memlane_probe(far, 0, 0, MEMLANE_ANY_TAG, NULL, NULL) == MEMLANE_EMPTY);
    size_t queued = 0;
    while ((status = memlane_request_enqueue(far, MEMLANE_REQUEST_DONE, NULL)) == MEMLANE_OK) queued++;
    REFUSED(status);
    while (memlane_queue_poll(far, &completion) == MEMLANE_OK) queued--;
    CHECK(queued == 0);

    free_all_memory();
    OK(memlane_worker_create(context, NULL, &third));
    CHECK(post_receives(0, count + 1000) == count + 1000);
    OK(memlane_worker_destroy(third));
    OK(memlane_worker_destroy(far));
    OK(memlane_worker_destroy(near));
    OK(memlane_context_destroy(context));
    puts("passed");
    return 0;
}
