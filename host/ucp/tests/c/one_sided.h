/* Memory handles, puts, gets and atomics. */

struct window {
    ucp_mem_h memory;
    ucp_rkey_h key;
    char *first;
};

static struct window map(void *address, size_t length, unsigned flags) {
    ucp_mem_map_params_t params = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS, .address = address, .length = length, .flags = flags};
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH | UCP_MEM_ATTR_FIELD_MEM_TYPE};
    struct window window = {0};
    OK(ucp_mem_map(context, &params, &window.memory));
    OK(ucp_mem_query(window.memory, &attr));
    CHECK(attr.length >= length && attr.mem_type == UCS_MEMORY_TYPE_HOST);
    window.first = address ? address : attr.address;
    return window;
}

static struct window open_window(void *address, size_t length, unsigned flags) {
    struct window window = map(address, length, flags);
    void *packed;
    size_t size;
    OK(ucp_rkey_pack(context, window.memory, &packed, &size));
    OK(ucp_ep_rkey_unpack(to[0], packed, &window.key));
    ucp_rkey_buffer_release(packed);
    return window;
}

static void close_window(struct window window) { ucp_rkey_destroy(window.key), OK(ucp_mem_unmap(context, window.memory)); }

static uint64_t fetch(ucp_atomic_op_t op, uint64_t operand, uint64_t reply, size_t width, struct window window) {
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER, .datatype = ucp_dt_make_contig(width), .reply_buffer = &reply};
    OK(finish(ucp_atomic_op_nbx(to[0], op, &operand, 1, (uint64_t)window.first, window.key, &param)));
    return reply;
}

static void puts_gets_and_atomics_reach_every_kind_of_mapping(void) {
    enum { LENGTH = 4 << 20 };
    open_pair(UCS_THREAD_MODE_SINGLE);
    char *own = malloc(LENGTH), *in = malloc(LENGTH), *place = mmap(NULL, LENGTH, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct window windows[] = {open_window(own, LENGTH, 0), open_window(NULL, LENGTH, UCP_MEM_MAP_ALLOCATE), open_window(place, LENGTH, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED)};
    for (size_t w = 0; w < COUNT(windows); w++) {
        struct window window = windows[w];
        uint64_t base = (uint64_t)window.first;
        for (size_t i = 0; i < COUNT(lengths); i++) {
            char *out = pattern(lengths[i], i + w);
            OK(finish(ucp_put_nbx(to[0], out, lengths[i], base + 3, window.key, &plain)));
            OK(ucp_worker_fence(workers[0]));
            CHECK(ucp_get_nbi(to[0], in, lengths[i], base + 3, window.key) >= 0);
            OK(finish(i % 2 ? ucp_ep_flush_nbx(to[0], &plain) : ucp_worker_flush_nbx(workers[0], &plain)));
            CHECK(has_pattern(window.first + 3, lengths[i], i + w) && has_pattern(in, lengths[i], i + w));
            free(out);
        }
        for (size_t width = 4; width <= 8; width += 4) {
            memset(window.first, 0, 8), memset(window.first + width, 0xee, 4);
            EQUAL(fetch(UCP_ATOMIC_OP_ADD, 12, 0, width, window), 0);
            EQUAL(fetch(UCP_ATOMIC_OP_AND, 10, 0, width, window), 12);
            EQUAL(fetch(UCP_ATOMIC_OP_OR, 3, 0, width, window), 8);
            EQUAL(fetch(UCP_ATOMIC_OP_XOR, 2, 0, width, window), 11);
            EQUAL(fetch(UCP_ATOMIC_OP_CSWAP, 1, 50, width, window), 9);
            EQUAL(fetch(UCP_ATOMIC_OP_CSWAP, 9, 60, width, window), 9);
            OK(ucp_atomic_post(to[0], UCP_ATOMIC_POST_OP_XOR, 4, width, base, window.key));
            OK(finish(ucp_ep_flush_nbx(to[0], &plain)));
            EQUAL(fetch(UCP_ATOMIC_OP_SWAP, 70, 0, width, window), 56);
            CHECK(window.first[0] == 70 && window.first[width] == (char)0xee);
        }
        close_window(window);
    }
    close_window(open_window(NULL, 0, 0));
    free(own), free(in);
    close_all();
}

/* Another process, which hands out its address and a key, and then makes no call until told to. */
struct target {
    pid_t process;
    int socket;
    uint64_t base;
    char address[8192], key[1024];
};

static struct target start_target(size_t length) {
    struct target target;
    int sockets[2];
    CHECK(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, sockets));
    if (!(target.process = fork())) {
        close(sockets[0]), open_context();
        /* A handle may come before any worker. */
        struct window window = map(pattern(length, 1), length, 0);
        ucp_address_t *address;
        void *key;
        size_t size;
        OK(ucp_worker_get_address(workers[0] = open_worker(UCS_THREAD_MODE_SINGLE), &address, &size));
        memcpy(target.address, address, size);
        OK(ucp_rkey_pack(context, window.memory, &key, &size));
        memcpy(target.key, key, size), target.base = (uint64_t)window.first, target.process = getpid();
        CHECK(write(sockets[1], &target, sizeof target) > 0);
        char order;
        while (read(sockets[1], &order, 1) == 1) {
            order = order == 'u' ? ucp_mem_unmap(context, window.memory) == UCS_OK : has_pattern(window.first, length, order);
            CHECK(write(sockets[1], &order, 1) == 1);
        }
        _exit(0);
    }
    close(sockets[1]);
    CHECK(read(sockets[0], &target, sizeof target) == sizeof target);
    target.socket = sockets[0];
    return target;
}

static bool ask(struct target *target, char order) { return write(target->socket, &order, 1) == 1 && read(target->socket, &order, 1) == 1 && order; }

static ucp_ep_h reach(struct target *target, ucs_status_t *failure) {
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = (void *)target->address, .err_mode = UCP_ERR_HANDLING_MODE_PEER, .err_handler = {note_error, failure}};
    ucp_ep_h endpoint;
    open_context(), workers[0] = open_worker(UCS_THREAD_MODE_SINGLE);
    OK(ucp_ep_create(workers[0], &params, &endpoint));
    return endpoint;
}

static void a_target_on_the_node_needs_no_progress(void) {
    enum { BLOCKS = 4096, BLOCK = 4096, LENGTH = BLOCKS * BLOCK };
    struct target target = start_target(LENGTH);
    ucs_status_t failure = UCS_OK;
    ucp_ep_h endpoint = reach(&target, &failure);
    ucp_rkey_h key;
    char *in = malloc(LENGTH), *out = pattern(LENGTH, 2);
    OK(ucp_ep_rkey_unpack(endpoint, target.key, &key));
    for (size_t i = 0, at = 0; i < BLOCKS; at = ++i * 7 % BLOCKS * BLOCK) EQUAL(ucp_get_nbi(endpoint, in + at, BLOCK, target.base + at, key), UCS_INPROGRESS);
    OK(ucp_ep_flush(endpoint));
    CHECK(has_pattern(in, LENGTH, 1));
    for (size_t i = 0, at = 0; i < BLOCKS; at = ++i * 7 % BLOCKS * BLOCK) EQUAL(ucp_put_nbi(endpoint, out + at, BLOCK, target.base + at, key), UCS_INPROGRESS);
    OK(ucp_worker_flush(workers[0]));
    CHECK(ask(&target, 2));
    /* A flush ends after what it covers. */
    void *put = ucp_put_nbx(endpoint, out, BLOCK, target.base, key, &plain);
    OK(finish(ucp_ep_flush_nbx(endpoint, &plain)));
    OK(ucp_request_check_status(put));
    finish(put);
    /* A list of ranges is one request. */
    ucp_dt_local_sgl_t local = {.field_mask = UCP_DT_LOCAL_SGL_FIELD_BUFFERS | UCP_DT_LOCAL_SGL_FIELD_LENGTHS, .buffers = (void *[]){in + 9, in}, .lengths = (size_t[]){LENGTH - 9, 9}};
    ucp_dt_remote_sgl_t remote = {.field_mask = UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS | UCP_DT_REMOTE_SGL_FIELD_RKEYS, .remote_addrs = (uint64_t[]){target.base + 9, target.base}, .rkeys = (ucp_rkey_h[]){key, key}};
    ucp_request_param_t list = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REMOTE, .datatype = ucp_dt_make_sgl(), .remote = &remote};
    OK(finish(ucp_put_nbx(endpoint, &local, 2, UCP_REMOTE_ADDR_INVALID, UCP_RKEY_INVALID, &list)));
    OK(ucp_ep_flush(endpoint));
    CHECK(ask(&target, 1));
    /* What lies outside the handle, or comes after its end, is refused and changes nothing. */
    EQUAL(ucp_put(endpoint, out, 2, target.base + LENGTH - 1, key), UCS_ERR_INVALID_ADDR);
    CHECK(ask(&target, 'u'));
    EQUAL(ucp_put(endpoint, out, BLOCK, target.base, key), UCS_ERR_INVALID_ADDR);
    EQUAL(ucp_ep_flush(endpoint), UCS_ERR_INVALID_ADDR);
    CHECK(ask(&target, 1) && failure == UCS_OK);
    ucp_rkey_destroy(key), free(in), free(out);
    close_all();
    close(target.socket), waitpid(target.process, NULL, 0);
}

static void a_killed_peer_fails_its_operations_and_calls_the_handler(void) {
    struct target target = start_target(8);
    ucs_status_t failure = UCS_OK;
    ucp_ep_h endpoint = reach(&target, &failure);
    ucp_rkey_h key;
    char word[8];
    size_t length;
    OK(ucp_ep_rkey_unpack(endpoint, target.key, &key));
    void *send = ucp_tag_send_sync_nbx(endpoint, "lost", 5, 1, &plain), *receive = ucp_stream_recv_nbx(endpoint, word, 8, &length, &plain);
    kill(target.process, SIGKILL), waitpid(target.process, NULL, 0);
    CHECK(ucp_get(endpoint, word, 8, target.base, key) < 0);
    UNTIL(failure != UCS_OK);
    CHECK(finish(send) < 0 && finish(receive) < 0 && finish(ucp_tag_send_nbx(endpoint, word, 8, 1, &plain)) == failure);
    OK(finish(ucp_ep_close_nb(endpoint, UCP_EP_CLOSE_MODE_FORCE)));
    ucp_rkey_destroy(key);
    close_all();
}

/* Both sides of an exchange may free their windows before they receive. */
static void an_unmap_does_not_wait_for_a_send_from_its_memory(void) {
    open_pair(UCS_THREAD_MODE_SINGLE);
    char *out = pattern(1 << 20, 4), *in = malloc(1 << 20);
    struct window window = open_window(out, 1 << 20, 0);
    void *send = ucp_tag_send_nbx(to[0], out, 1 << 20, 1, &plain);
    UNTIL(ucp_tag_probe_nb(workers[1], 1, -1, 0, &(ucp_tag_recv_info_t){0}));
    close_window(window);
    OK(finish(ucp_tag_recv_nbx(workers[1], in, 1 << 20, 1, -1, &plain))), OK(finish(send));
    CHECK(has_pattern(in, 1 << 20, 4));
    free(out), free(in);
    close_all();
}
