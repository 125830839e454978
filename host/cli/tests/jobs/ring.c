/* A job that never ends, on the C API: `ring FOLDER PART`. Its ranks swap addresses through the folder, and
 * each then plays its part towards the next. */
#include <memlane.h>

#include "../../../ofi/tests/c/check.h"

#define STARTS(call) CHECK((call) >= 0)

static const char secret[] = "swordfish";
static char room[1 << 20];
static memlane_worker_t *worker;

static memlane_endpoint_t meet(const char *folder, int rank, int other) {
    char path[4096], done[4096];
    const void *address;
    size_t length;
    memlane_endpoint_t endpoint;
    FILE *file;
    OK(memlane_worker_address(worker, &address, &length));
    snprintf(path, sizeof path, "%s/%d.new", folder, rank), snprintf(done, sizeof done, "%s/%d", folder, rank);
    CHECK(file = fopen(path, "w"));
    EQUAL(fwrite(address, 1, length, file), length), OK(fclose(file)), OK(rename(path, done));
    snprintf(path, sizeof path, "%s/%d", folder, other);
    while (!(file = fopen(path, "r"))) usleep(1000);
    length = fread(room, 1, sizeof room, file);
    OK(memlane_connect(worker, room, length, &endpoint));
    return endpoint;
}

int main(int argc, char **argv) {
    EQUAL(argc, 3);
    int rank = atoi(getenv("PMI_RANK")), ranks = atoi(getenv("PMI_SIZE"));
    const char *part = argv[2];
    memlane_context_t *context;
    memlane_request_t request, other;
    OK(memlane_context_create(NULL, &context));
    OK(memlane_worker_create(context, NULL, &worker));
    memlane_endpoint_t next = meet(argv[1], rank, (rank + 1) % ranks);

    if (!strcmp(part, "compute")) {
        /* The child has the worker's descriptors, and no worker. */
        CHECK(fork() >= 0);
        for (;;) pause();
    } else if (!strcmp(part, "receive")) {
        STARTS(memlane_send(worker, next, 0x11, secret, sizeof secret, NULL, &other));
        STARTS(memlane_receive(worker, next, 0x22, MEMLANE_EXACT_TAG, room, 100, NULL, &request));
    } else if (!strcmp(part, "send")) {
        STARTS(memlane_send(worker, next, 0x33, room, sizeof room, NULL, &request));
    } else if (!strcmp(part, "flood")) {
        for (int i = 0; i < 2000; i++) STARTS(memlane_send(worker, next, 0x44, room, 1000, NULL, &request));
    } else {
        /* Large messages keep moving, beside a receive that never ends. */
        OK(strcmp(part, "chat"));
        static char out[1 << 20];
        STARTS(memlane_receive(worker, next, 0x22, MEMLANE_EXACT_TAG, NULL, 0, NULL, &request));
        for (;; usleep(10000)) {
            STARTS(memlane_send(worker, next, 0x55, out, sizeof out, NULL, &other));
            STARTS(memlane_receive(worker, next, 0x55, MEMLANE_EXACT_TAG, room, sizeof room, NULL, &request));
            OK(memlane_request_wait(worker, request, MEMLANE_FOREVER, NULL));
            OK(memlane_request_wait(worker, other, MEMLANE_FOREVER, NULL));
        }
    }
    memlane_request_wait(worker, request, MEMLANE_FOREVER, NULL);
    fprintf(stderr, "the wait has ended: %s\n", memlane_last_error());
    return 0;
}
