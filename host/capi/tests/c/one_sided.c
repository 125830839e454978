/* Memory handles, keys, puts, gets and atomics. Each rank works on the other's memory. */
#include "suite.h"

static memlane_key_t swap_keys(memlane_mem_t mem, memlane_key_info_t *info) {
    char packed[2048] = {0};
    size_t needed, length = 1;
    memlane_key_t key;
    OK(memlane_key_pack(worker, mem, NULL, &needed));
    FAILS(memlane_key_pack(worker, mem, packed, &length), TRUNCATED, "room");
    CHECK(length == needed && length <= sizeof packed && packed[0] == 0);
    OK(memlane_key_pack(worker, mem, packed, &length));
    swap(packed, packed, sizeof packed);
    FAILS(memlane_key_unpack(worker, peer, packed, 5, &key), INVALID_ARGUMENT, "key");
    OK(memlane_key_unpack(worker, peer, packed, sizeof packed, &key));
    *info = (memlane_key_info_t){.size = sizeof *info};
    OK(memlane_key_query(worker, key, info));
    return key;
}

static void flush(void) {
    memlane_request_t request;
    OK(memlane_flush(worker, peer, &request));
    finish(request);
}

static void release(memlane_mem_t mem, memlane_key_t key) {
    memlane_request_t request;
    OK(memlane_key_release(worker, key));
    FAILS(memlane_key_release(worker, key), INVALID_ARGUMENT, "key is not valid");
    barrier();
    OK(memlane_mem_release(worker, mem, &request));
    finish(request);
}

static void atomics(memlane_key_t key, uint64_t address, uint32_t width) {
    const uint64_t high = width == 8 ? UINT64_C(1) << 40 : 0;
    const struct {
        uint32_t op;
        uint64_t operand, compare, before;
    } steps[] = {
        {MEMLANE_ATOMIC_SWAP, high + 12, 0, 5},       {MEMLANE_ATOMIC_AND, 6, 0, high + 12},
        {MEMLANE_ATOMIC_OR, 5, 0, 4},                 {MEMLANE_ATOMIC_XOR, 6, 0, 5},
        {MEMLANE_ATOMIC_COMPARE_SWAP, 9, 2, 3},       {MEMLANE_ATOMIC_COMPARE_SWAP, 9, 3, 3},
        {MEMLANE_ATOMIC_ADD, (uint64_t)-9, 0, 9},     {MEMLANE_ATOMIC_ADD, 0, 0, 0},
    };
    memlane_request_t request;
    memlane_atomic_t atomic = {.size = sizeof atomic, .width = width, .operand = 5};
    OK(memlane_atomic(worker, key, address, &atomic, &request));
    OK(memlane_request_detach(worker, request));
    OK(memlane_fence(worker, peer));
    for (size_t i = 0; i < sizeof steps / sizeof *steps; i++) {
        atomic.op = steps[i].op, atomic.operand = steps[i].operand, atomic.compare = steps[i].compare;
        OK(memlane_fetch_atomic(worker, key, address, &atomic, &request));
        CHECK(finish(request).value == steps[i].before);
    }
    atomic.width = 2;
    FAILS(memlane_atomic(worker, key, address, &atomic, &request), UNSUPPORTED, "width 2");
}

static void copies(size_t length, memlane_key_t flag_key, uint64_t flag_address, const uint64_t *flag) {
    block_t window = block(length, 10 + rank), local = block(length, 100);
    memlane_mem_t mem, theirs;
    memlane_key_info_t remote;
    memlane_request_t request;
    memlane_key_t short_key;
    OK(memlane_mem_register(worker, window.address, length, &mem));
    memlane_key_t key = swap_keys(mem, &remote);
    CHECK(remote.endpoint == peer && remote.length == length);
    FAILS(memlane_get(worker, key, remote.address + 1, local.address, length, NULL, &request), ACCESS, "");

    /* Each fetches the other's pattern, and then puts its own there. */
    swap(&mem, &theirs, sizeof mem);
    OK(memlane_key_from_mem(worker, peer, theirs, &short_key));
    OK(memlane_get(worker, short_key, remote.address, local.address, length, NULL, &request));
    finish(request);
    OK(memlane_key_release(worker, short_key));
    CHECK(holds(local, 0, length, 10 + !rank));
    barrier();
    OK(memlane_put(worker, key, remote.address, local.address + 1, length - 1, NULL, &request));
    finish(request);
    OK(memlane_flush_all(worker));
    barrier();
    CHECK(holds(window, 0, length - 1, 11 + rank));

    uint64_t before = *flag;
    memlane_atomic_t add_one = {.size = sizeof add_one, .operand = 1};
    memlane_options_t wrong_hint = {.size = sizeof wrong_hint, .mem = mem};
    CHECK(memlane_put(worker, key, remote.address, local.address, length, &wrong_hint, &request) < 0);
    barrier();
    OK(memlane_put_signal(worker, key, remote.address, local.address, length, flag_key, flag_address, &add_one, NULL, &request));
    finish(request);
    while (__atomic_load_n(flag, __ATOMIC_ACQUIRE) == before) memlane_worker_wait(worker, 100000);
    CHECK(holds(window, 0, length, 10 + rank));
    flush();
    release(mem, key);
    discard(window);
    discard(local);
}

static void restricted(uint64_t access) {
    uint64_t word = 10 + rank, address = (uintptr_t)&word, got = 0;
    memlane_mem_t mem, theirs;
    memlane_key_t key;
    memlane_request_t request;
    size_t length;
    FAILS(memlane_mem_register_restricted(worker, &word, 8, 4, &mem), UNSUPPORTED, "flag");
    OK(memlane_mem_register_restricted(worker, &word, 8, access, &mem));
    FAILS(memlane_key_pack(worker, mem, NULL, &length), INVALID_ARGUMENT, "restricted");
    swap(&mem, &theirs, sizeof mem);
    swap(&address, &address, sizeof address);
    OK(memlane_key_from_mem(worker, peer, theirs, &key));
    const bool reads = access & MEMLANE_ACCESS_READ, writes = access & MEMLANE_ACCESS_WRITE;

    OK(memlane_get(worker, key, address, &got, 8, NULL, &request));
    CHECK(memlane_request_wait(worker, request, PATIENCE, NULL) == (reads ? MEMLANE_OK : MEMLANE_ERROR_ACCESS));
    CHECK(got == (reads ? 10u + !rank : 0));
    barrier();
    got = 7;
    OK(memlane_put(worker, key, address, &got, 8, NULL, &request));
    finish(request);
    CHECK(memlane_flush_all(worker) == (writes ? MEMLANE_OK : MEMLANE_ERROR_ACCESS));
    release(mem, key);
    CHECK(word == (writes ? 7 : 10u + rank));
}

/* One worker makes the handle and unpacks the key, and another uses and ends both. */
static void siblings(void) {
    memlane_worker_t *const first = worker, *second;
    const memlane_endpoint_t first_peer = peer;
    uint64_t words[2] = {10 + rank, 0};
    memlane_mem_t mem;
    memlane_key_info_t remote;
    memlane_request_t request;
    worker = join(0, &peer);
    OK(memlane_worker_create(context, NULL, &second));
    OK(memlane_mem_register(worker, words, sizeof words, &mem));
    const memlane_key_t key = swap_keys(mem, &remote);
    const memlane_options_t in_handle = {.size = sizeof in_handle, .mem = mem};
    OK(memlane_get(second, key, remote.address, &words[1], 8, &in_handle, &request));
    while (memlane_request_wait(second, request, 0, NULL) == MEMLANE_ERROR_TIMED_OUT) memlane_worker_progress(worker);
    CHECK(words[1] == 10u + !rank);
    OK(memlane_key_release(second, key));
    FAILS(memlane_get(worker, key, remote.address, &words[1], 8, NULL, &request), INVALID_ARGUMENT, "key is not valid");
    barrier();
    OK(memlane_mem_release(second, mem, &request));
    while (memlane_request_wait(second, request, 0, NULL) == MEMLANE_ERROR_TIMED_OUT) memlane_worker_progress(worker);
    FAILS(memlane_mem_release(worker, mem, &request), INVALID_ARGUMENT, "handle");
    OK(memlane_worker_destroy(second));
    OK(memlane_worker_destroy(worker));
    worker = first, peer = first_peer;
}

void test_one_sided(void) {
    siblings();
    for (uint64_t access = 0; access <= (MEMLANE_ACCESS_READ | MEMLANE_ACCESS_WRITE); access++) restricted(access);

    void *words;
    memlane_mem_t mem;
    memlane_key_info_t remote;
    memlane_request_t request;
    OK(memlane_mem_alloc(worker, 64, NULL, &words, &mem));
    memlane_key_t key = swap_keys(mem, &remote);
    CHECK(!remote.local_pointer == (strcmp(lane, "shm") != 0));
    atomics(key, remote.address + 8, 8);
    atomics(key, remote.address + 20, 4);
    copies(SMALL, key, remote.address, words);
    copies(LARGE, key, remote.address, words);
    release(mem, key);

    bool on_host = strcmp(kind, "host") == 0;
    memlane_alloc_params_t params = {.size = sizeof params, .kind = kind, .device = !on_host};
    memlane_pointer_info_t info = {.size = sizeof info};
    params.flags = on_host ? 0 : MEMLANE_ALLOC_ON_DEVICE;
    OK(memlane_mem_alloc(worker, 64, &params, &words, &mem));
    OK(memlane_pointer_query(context, words, 64, &info));
    CHECK(strcmp(info.kind, kind) == 0 && info.flags == (on_host ? MEMLANE_POINTER_HOST_ACCESSIBLE : 0));
    OK(memlane_mem_release(worker, mem, &request));
    finish(request);
    params.kind = "tape";
    FAILS(memlane_mem_alloc(worker, 64, &params, &words, &mem), UNSUPPORTED, "tape");
}
