/* Bad input gets an error that names it, and structs of other versions are understood. */
#include "suite.h"

static void handles(void) {
    memlane_request_t request;
    memlane_endpoint_t endpoint;
    memlane_worker_t *first, *second;
    const void *address;
    size_t length;
    FAILS(memlane_worker_progress(NULL), INVALID_ARGUMENT, "worker is null");
    FAILS(memlane_worker_create(NULL, NULL, &first), INVALID_ARGUMENT, "context is null");
    FAILS(memlane_worker_progress((memlane_worker_t *)context), INVALID_ARGUMENT, "worker is not valid");
    FAILS(memlane_worker_progress((memlane_worker_t *)&request), INVALID_ARGUMENT, "worker is not valid");

    /* The second worker takes the first one's place, but not its handle. */
    OK(memlane_worker_create(context, NULL, &first));
    OK(memlane_worker_destroy(first));
    OK(memlane_worker_create(context, NULL, &second));
    FAILS(memlane_worker_progress(first), INVALID_ARGUMENT, "worker is not valid");
    FAILS(memlane_worker_destroy(first), INVALID_ARGUMENT, "worker is not valid");
    OK(memlane_worker_destroy(second));

    FAILS(memlane_send(worker, 0, 1, "", 0, NULL, &request), INVALID_ARGUMENT, "endpoint is null");
    FAILS(memlane_send(worker, peer, 1, NULL, 8, NULL, &request), INVALID_ARGUMENT, "buffer is null");
    FAILS(memlane_send(worker, peer, 1, "", 0, NULL, NULL), INVALID_ARGUMENT, "`request` is null");
    FAILS(memlane_request_test(worker, 0, NULL), INVALID_ARGUMENT, "request is null");
    FAILS(memlane_put(worker, 0, 0, "", 0, NULL, &request), INVALID_ARGUMENT, "key is null");
    FAILS(memlane_message_release(worker, 0), INVALID_ARGUMENT, "message is null");
    FAILS(memlane_allocation_destroy(NULL), INVALID_ARGUMENT, "allocation is null");
    OK(memlane_worker_address(worker, &address, &length));
    FAILS(memlane_connect(worker, address, length - 1, &endpoint), INVALID_ARGUMENT, "address");
}

static void structs(void) {
    memlane_request_t request;
    struct {
        memlane_options_t known;
        uint64_t later;
    } newer = {.known.size = sizeof newer, .later = 1};
    FAILS(memlane_send(worker, peer, 1, "abc", 3, &newer.known, &request), UNSUPPORTED, "this version");
    newer.later = 0;
    OK(memlane_send(worker, peer, 1, "abc", 3, &newer.known, &request));
    finish(request);

    /* What lies past an older struct's end is neither read nor written. */
    char room[3];
    memlane_options_t older = {.size = offsetof(memlane_options_t, channel), .channel = 9};
    memlane_completion_t unset = {0}, shorter = {.size = offsetof(memlane_completion_t, tag), .tag = 77};
    OK(memlane_receive(worker, peer, 1, MEMLANE_EXACT_TAG, room, 3, &older, &request));
    FAILS(memlane_request_wait(worker, request, PATIENCE, &unset), INVALID_ARGUMENT, "completion->size");
    OK(memlane_request_wait(worker, request, PATIENCE, &shorter));
    CHECK(shorter.length == 3 && shorter.tag == 77 && memcmp(room, "abc", 3) == 0);
    FAILS(memlane_request_test(worker, request, NULL), INVALID_ARGUMENT, "request is not valid");

    memlane_options_t options = {.size = sizeof options, .flags = UINT64_C(1) << 40};
    FAILS(memlane_send(worker, peer, 1, "", 0, &options, &request), UNSUPPORTED, "0x10000000000");
    options.flags = MEMLANE_OP_SYNCHRONOUS;
    FAILS(memlane_receive(worker, peer, 1, 0, room, 3, &options, &request), UNSUPPORTED, "flags");
    options.stride = 8;
    FAILS(memlane_send(worker, peer, 1, "", 0, &options, &request), INVALID_ARGUMENT, "MEMLANE_OP_STRIDED");
}

void test_arguments(void) {
    handles();
    structs();
    memlane_context_t *other;
    const char *settings[] = {"transports=tpc", NULL};
    memlane_context_params_t params = {.size = sizeof params, .settings = settings};
    FAILS(memlane_context_create(&params, &other), BAD_SETTING, "tpc");
    settings[0] = "transports";
    FAILS(memlane_context_create(&params, &other), BAD_SETTING, "NAME=VALUE");
    CHECK(atoi(memlane_version()) == MEMLANE_VERSION_MAJOR);
    for (memlane_status_t status = MEMLANE_ERROR_INTERNAL - 1; status <= MEMLANE_EMPTY; status++)
        CHECK(!strstr(memlane_status_name(status), "unknown") == (status >= MEMLANE_ERROR_INTERNAL));
}
