/* Groups, halo plans, allreduce and barrier. */
#include "suite.h"

#define ITEMS ((size_t)300)

static int allgather(const void *mine, void *all, size_t length, void *code) {
    memcpy((char *)all + rank * length, mine, length);
    swap(mine, (char *)all + !rank * length, length);
    return *(int *)code;
}

/* Copies between any two kinds of memory, by a message to this process. */
static void copy(void *to, const void *from, size_t length) {
    const void *address;
    size_t address_length;
    memlane_endpoint_t myself;
    memlane_request_t sent, received;
    OK(memlane_worker_address(worker, &address, &address_length));
    OK(memlane_connect(worker, address, address_length, &myself));
    OK(memlane_receive(worker, myself, 77, UINT64_MAX, to, length, NULL, &received));
    OK(memlane_send(worker, myself, 77, from, length, NULL, &sent));
    finish(sent);
    finish(received);
}

static void see_route(const memlane_halo_route_t *route, void *seen) {
    bool is_mapped = strcmp(lane, "shm") == 0, on_host = strcmp(kind, "host") == 0;
    CHECK(route->rank == !rank && strcmp(route->method, is_mapped ? "copy" : on_host ? "put" : "staged") == 0);
    CHECK(strstr(route->lanes, is_mapped && !on_host ? "_ipc" : lane) && !*route->note == is_mapped);
    *(int *)seen += 1;
}

static void see_blocking(const char *reason, void *seen) {
    CHECK(strstr(reason, strcmp(kind, "host") == 0 ? "host memory" : "MEMLANE_HALO_STREAMS"));
    *(int *)seen += 10;
}

static void exchange_halos(memlane_group_t *group) {
    memlane_alloc_params_t memory = {.size = sizeof memory, .kind = kind};
    memlane_halo_params_t params = {.size = sizeof params, .flags = 2, .item_size = 4, .memory = &memory};
    memlane_halo_segment_t other[2] = {{!rank, 1}, {!rank, ITEMS - 1}}, nobody = {-2, 1};
    memlane_halo_t *halo;
    void *send;
    const void *all, *second;
    int seen = 0;
    FAILS(memlane_halo_create(group, other, 2, other, 2, &params, &halo), UNSUPPORTED, "flags");
    params.flags = 0;
    /* One rank's mistake fails the other's call too, and the next plans still match. */
    if (rank == 0) FAILS(memlane_halo_create(group, &nobody, 1, other, 2, &params, &halo), INVALID_ARGUMENT, "rank -2");
    else FAILS(memlane_halo_create(group, other, 2, other, 2, &params, &halo), PEER_FAILED, "rank -2");
    FAILS(memlane_halo_create(group, other, 2, NULL, 2, &params, &halo), INVALID_ARGUMENT, "`receives` is null");
    OK(memlane_halo_create(group, other, 2, other, 2, &params, &halo));
    FAILS(memlane_halo_wait(halo, NULL), INVALID_ARGUMENT, "not started");

    for (unsigned item_size = 3; item_size < 100; item_size *= 3) {
        block_t mine = block(ITEMS * item_size, item_size + (unsigned)rank);
        OK(memlane_halo_send_buffer(halo, item_size, &send));
        copy(send, mine.address, ITEMS * item_size);
        OK(memlane_halo_start(halo, item_size, NULL));
        OK(memlane_halo_wait(halo, NULL));
        OK(memlane_halo_synchronize(halo));
        OK(memlane_halo_receive_buffer(halo, &all));
        OK(memlane_halo_received(halo, 1, &second));
        CHECK(second == (const char *)all + item_size);
        copy(mine.address, all, ITEMS * item_size);
        CHECK(holds(mine, 0, ITEMS * item_size, item_size + !rank));
        discard(mine);
    }
    OK(memlane_halo_check(halo));
    OK(memlane_halo_routes(halo, see_route, see_blocking, &seen));
    CHECK(seen == 11);
    OK(memlane_group_barrier(group));
    OK(memlane_halo_destroy(halo));
    FAILS(memlane_halo_check(halo), INVALID_ARGUMENT, "not valid");
}

#define REDUCES(type, name, op, first, second, expected)                                     \
    do {                                                                                     \
        type value = rank ? second : first;                                                  \
        OK(memlane_group_allreduce(group, &value, 1, MEMLANE_TYPE_##name, MEMLANE_REDUCE_##op)); \
        CHECK(value == expected);                                                            \
    } while (0)

void test_groups(void) {
    memlane_group_t *group;
    int code = 5;
    FAILS(memlane_group_create(context, -1, 2, allgather, &code, NULL, &group), INVALID_ARGUMENT, "no rank -1");
    FAILS(memlane_group_create(context, rank, 2, allgather, &code, NULL, &group), PEER_FAILED, "code 5");
    code = 0;
    OK(memlane_group_create(context, rank, 2, allgather, &code, NULL, &group));

    REDUCES(int32_t, INT32, MIN, -1, 1, -1);
    REDUCES(uint32_t, UINT32, MIN, UINT32_MAX, 1u, 1u);
    REDUCES(int64_t, INT64, MAX, -1, INT64_C(1) << 40, INT64_C(1) << 40);
    REDUCES(uint64_t, UINT64, MAX, UINT64_MAX, 1u, UINT64_MAX);
    REDUCES(float, FLOAT, SUM, 0.5f, 2.0f, 2.5f);
    REDUCES(double, DOUBLE, SUM, 0.25, -2.0, -1.75);
    block_t values = block(16, 0);
    FAILS(memlane_group_allreduce(group, values.address, 1, 0, MEMLANE_REDUCE_SUM), INVALID_ARGUMENT, "`value_type`");
    FAILS(memlane_group_allreduce(group, values.address, 1, MEMLANE_TYPE_FLOAT, 9), INVALID_ARGUMENT, "`op`");
    FAILS(memlane_group_allreduce(group, values.address + 1, 1, MEMLANE_TYPE_FLOAT, MEMLANE_REDUCE_SUM),
          INVALID_ARGUMENT, "aligned");
    if (strcmp(kind, "host") != 0)
        FAILS(memlane_group_allreduce(group, values.address, 1, MEMLANE_TYPE_FLOAT, MEMLANE_REDUCE_SUM),
              INVALID_ARGUMENT, "takes host memory");
    discard(values);

    exchange_halos(group);
    OK(memlane_group_destroy(group));
}
