/* Each limit can be reached, and one more is refused by name. */
#include "suite.h"

static void counts(void) {
    const char *settings[] = {"transports=shm", "endpoint_limit=1", "request_limit=4", NULL};
    memlane_context_params_t params = {.size = sizeof params, .settings = settings};
    memlane_context_t *small;
    memlane_worker_t *one, *other;
    memlane_endpoint_t itself, refused;
    memlane_request_t request;
    const void *address;
    size_t length;
    OK(memlane_context_create(&params, &small));
    OK(memlane_worker_create(small, NULL, &one));
    OK(memlane_worker_create(small, NULL, &other));

    OK(memlane_worker_address(one, &address, &length));
    OK(memlane_connect(one, address, length, &itself));
    OK(memlane_worker_address(other, &address, &length));
    FAILS(memlane_connect(one, address, length, &refused), LIMIT, "endpoint_limit=1");

    for (int i = 0; i < 4; i++) OK(memlane_receive(one, 0, 1, MEMLANE_EXACT_TAG, NULL, 0, NULL, &request));
    memlane_options_t options = {.size = sizeof options, .flags = MEMLANE_OP_SYNCHRONOUS};
    FAILS(memlane_send(one, itself, 2, "", 0, &options, &request), LIMIT, "request_limit=4");

    OK(memlane_worker_destroy(other));
    OK(memlane_worker_destroy(one));
    OK(memlane_context_destroy(small));
}

static void sizes(void) {
    static char bytes[65537];
    memlane_request_t request;
    memlane_endpoint_t endpoint;
    const void *address;
    size_t length;
    FAILS(memlane_send(worker, peer, 1, bytes, (size_t)1 << 63, NULL, &request), INVALID_ARGUMENT, "2^63 - 1 bytes");
    FAILS(memlane_active_send(worker, peer, 9, bytes, MEMLANE_ACTIVE_MAX_HEADER + 1, "", 0, NULL, &request), LIMIT,
          "at most 1024");

    /* An address gives its length after five bytes, without 13 for its head and checksum. */
    OK(memlane_worker_address(worker, &address, &length));
    uint32_t body = sizeof bytes - 13;
    memcpy(bytes, address, 5);
    memcpy(bytes + 5, &body, sizeof body);
    FAILS(memlane_connect(worker, bytes, sizeof bytes, &endpoint), LIMIT, "at most 65536");
}

void test_limits(void) {
    counts();
    sizes();
}
