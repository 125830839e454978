/* A C program written against release 1.1. Two processes use each family of calls on each other. */
#include <memlane.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, memlane_last_error()), exit(1)))
#define OK(call) CHECK((call) == MEMLANE_OK)
#define PATIENCE INT64_C(60000000000)

enum { LONG = 300000, BLOB = 4096 };

static int rank, line;
static memlane_context_t *context;
static memlane_worker_t *worker;
static memlane_endpoint_t peer;
static memlane_request_t sending, receiving;

static int allgather(const void *mine, void *all, size_t length, void *argument) {
    (void)argument;
    memcpy((char *)all + rank * length, mine, length);
    return write(line, mine, length) != (ssize_t)length ||
           recv(line, (char *)all + !rank * length, length, MSG_WAITALL) != (ssize_t)length;
}

static memlane_completion_t finish(memlane_request_t request) {
    memlane_completion_t completion = {.size = sizeof completion};
    OK(memlane_request_wait(worker, request, PATIENCE, &completion));
    return completion;
}

static memlane_completion_t swap(const void *mine, void *theirs, size_t length, const memlane_options_t *options) {
    OK(memlane_receive(worker, peer, 0x70, 0xf0, theirs, length, NULL, &receiving));
    OK(memlane_send(worker, peer, 0x71, mine, length, options, &sending));
    finish(sending);
    return finish(receiving);
}

static void tagged(void) {
    static char mine[LONG], theirs[LONG];
    memset(mine, 'a' + rank, LONG);
    memlane_options_t options = {.size = sizeof options, .flags = MEMLANE_OP_IMMEDIATE, .immediate = 99};
    memlane_completion_t got = swap(mine, theirs, LONG, &options);
    CHECK(got.length == LONG && got.tag == 0x71 && got.source == peer && got.immediate == 99);
    CHECK(got.flags == MEMLANE_COMPLETION_IMMEDIATE && theirs[0] == 'a' + !rank && theirs[LONG - 1] == theirs[0]);

    options = (memlane_options_t){.size = sizeof options, .flags = MEMLANE_OP_STRIDED, .count = 3, .stride = 2};
    OK(memlane_receive(worker, MEMLANE_ANY_SOURCE, 2, MEMLANE_EXACT_TAG, theirs, 2, NULL, &receiving));
    OK(memlane_request_enqueue(worker, receiving, theirs));
    OK(memlane_send(worker, peer, 2, "x-y-z", 1, &options, &sending));
    finish(sending);
    OK(memlane_queue_wait(worker, PATIENCE, &got));
    CHECK(got.status == MEMLANE_ERROR_TRUNCATED && got.length == 3 && got.argument == theirs && !memcmp(theirs, "xy", 2));
}

static void on_message(memlane_worker_t *own, const memlane_active_message_t *message, void *has_come) {
    CHECK(own == worker && message->source == peer && message->header_length == 4 && message->length == 4);
    CHECK(!memcmp(message->header, "head", 4) && !memcmp(message->data, "body", 4));
    *(bool *)has_come = true;
}

static bool is_set(memlane_worker_t *own, void *flag) { return (void)own, *(bool *)flag; }

static void on_complete(memlane_worker_t *own, const memlane_completion_t *completion, void *has_come) {
    CHECK(own == worker && completion->status == MEMLANE_OK && completion->length == 4);
    *(bool *)has_come = true;
}

static void called_back(void) {
    bool has_come = false;
    char room[4];
    OK(memlane_receive_with_callback(worker, peer, 4, MEMLANE_EXACT_TAG, room, 4, NULL, on_complete, &has_come, NULL));
    OK(memlane_send(worker, peer, 4, "back", 4, NULL, &sending));
    finish(sending);
    OK(memlane_worker_wait_until(worker, is_set, &has_come, PATIENCE));
    CHECK(!memcmp(room, "back", 4));
}

static void active(void) {
    static bool has_come;
    OK(memlane_active_set_handler(worker, 3, on_message, &has_come));
    OK(memlane_active_send(worker, peer, 3, "head", 4, "body", 4, NULL, &sending));
    finish(sending);
    OK(memlane_worker_wait_until(worker, is_set, &has_come, PATIENCE));
}

static void one_sided(void) {
    char mine[BLOB] = {0}, theirs[BLOB];
    size_t length = BLOB;
    void *words;
    memlane_mem_t mem;
    memlane_key_t key;
    memlane_key_info_t remote = {.size = sizeof remote};
    memlane_alloc_params_t params = {.size = sizeof params, .kind = "host"};
    OK(memlane_mem_alloc(worker, 64, &params, &words, &mem));
    OK(memlane_key_pack(worker, mem, mine, &length));
    swap(mine, theirs, BLOB, NULL);
    OK(memlane_key_unpack(worker, peer, theirs, BLOB, &key));
    OK(memlane_key_query(worker, key, &remote));
    CHECK(remote.endpoint == peer && remote.length == 64);

    uint64_t value = 40;
    memlane_atomic_t add = {.size = sizeof add, .op = MEMLANE_ATOMIC_ADD, .operand = 2};
    OK(memlane_put(worker, key, remote.address, &value, 8, NULL, &sending));
    finish(sending);
    OK(memlane_fence(worker, peer));
    OK(memlane_fetch_atomic(worker, key, remote.address, &add, &sending));
    CHECK(finish(sending).value == 40);
    OK(memlane_get(worker, key, remote.address, &value, 8, NULL, &receiving));
    finish(receiving);
    OK(memlane_flush_all(worker));
    OK(memlane_key_release(worker, key));
    swap(mine, theirs, 1, NULL);
    CHECK(value == 42 && *(uint64_t *)words == 42);
    OK(memlane_mem_release(worker, mem, &sending));
    finish(sending);
}

static void group(void) {
    memlane_group_t *group;
    memlane_halo_t *halo;
    memlane_halo_segment_t other = {.rank = !rank, .count = 1};
    memlane_halo_params_t params = {.size = sizeof params, .item_size = sizeof(double)};
    void *out;
    const void *in;
    OK(memlane_group_create(context, rank, 2, allgather, NULL, NULL, &group));
    OK(memlane_halo_create(group, &other, 1, &other, 1, &params, &halo));
    OK(memlane_halo_send_buffer(halo, sizeof(double), &out));
    *(double *)out = 1.5 + rank;
    OK(memlane_halo_start(halo, sizeof(double), NULL));
    OK(memlane_halo_wait(halo, NULL));
    OK(memlane_halo_receive_buffer(halo, &in));
    double sum = *(const double *)in;
    CHECK(sum == 1.5 + !rank);
    OK(memlane_group_allreduce(group, &sum, 1, MEMLANE_TYPE_DOUBLE, MEMLANE_REDUCE_SUM));
    CHECK(sum == 4);
    OK(memlane_halo_destroy(halo));
    OK(memlane_group_destroy(group));
}

static void find_lane(const memlane_lane_info_t *lane, void *name) {
    if (!strcmp(lane->name, name) && lane->bytes_per_s > 0) printf("%s\n", lane->name);
}

/* Takes the lane to use, which each process prints if it finds it. */
int main(int argc, char **argv) {
    int ends[2], status = 0;
    CHECK(argc == 2 && !socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    rank = fork() == 0;
    line = ends[rank];
    close(ends[!rank]);

    char transports[64], mine[BLOB] = {0}, both[2][BLOB];
    snprintf(transports, sizeof transports, "transports=%s", argv[1]);
    memlane_context_params_t params = {.size = sizeof params, .settings = (const char *[]){transports, NULL}};
    const void *address;
    size_t length;
    OK(memlane_context_create(&params, &context));
    OK(memlane_worker_create(context, NULL, &worker));
    OK(memlane_worker_address(worker, &address, &length));
    CHECK(length <= BLOB && !allgather(memcpy(mine, address, length), both, BLOB, NULL));
    OK(memlane_connect(worker, both[!rank], BLOB, &peer));
    OK(memlane_worker_lanes(worker, find_lane, argv[1]));

    tagged();
    called_back();
    active();
    one_sided();
    group();
    OK(memlane_worker_destroy(worker));
    OK(memlane_context_destroy(context));
    CHECK(rank || wait(&status) > 0);
    return status != 0;
}
