/* Tagged messages, datatypes, active messages and streams. */

static ucp_tag_recv_info_t heard;
static ucs_status_t heard_status;
static int callbacks;

static void on_received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *data) {
    EQUAL(((struct slot *)request)->mark, 77);
    if (status != UCS_ERR_CANCELED) heard = *info;
    heard_status = status, callbacks++;
    if (data) ucp_request_free(request);
}

static const ucp_request_param_t called = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FLAG_NO_IMM_CMPL, .cb.recv = on_received};

static void tags_of_every_size_arrive_expected_or_not(void) {
    open_pair(UCS_THREAD_MODE_SINGLE);
    for (size_t i = 0; i < COUNT(lengths); i++) {
        size_t length = lengths[i];
        pass(to[0], workers[1], length);
        char *out = pattern(length, i), *in = malloc(length + 1);
        void *send = ucp_tag_send_sync_nbx(to[1], out, length, 0x1234 + i, &plain);
        ucp_tag_recv_info_t info;
        UNTIL(ucp_tag_probe_nb(workers[0], 0x1200, 0xff00, 0, &info));
        CHECK(info.length == length && info.sender_tag == 0x1234 + i);
        EQUAL(ucp_request_check_status(send), UCS_INPROGRESS);
        ucp_tag_message_h message = ucp_tag_probe_nb(workers[0], 0, 0, 1, &info);
        CHECK(message && !ucp_tag_probe_nb(workers[0], 0, 0, 0, &info));
        OK(finish(ucp_tag_msg_recv_nbx(workers[0], in, length, message, &called)));
        CHECK(has_pattern(in, length, i) && heard.length == length && callbacks == (int)i + 1);
        OK(finish(send));
        free(out), free(in);
    }
    close_all();
}

static void requests_are_freed_released_cancelled_and_brought(void) {
    open_pair(UCS_THREAD_MODE_SINGLE);
    int words[4] = {0}, seven = 7;
    /* A release keeps the callback, and a free drops it. */
    ucp_request_release(ucp_tag_recv_nbx(workers[1], &words[0], 4, 1, -1, &called));
    ucp_request_free(ucp_tag_recv_nbx(workers[1], &words[1], 4, 2, -1, &called));
    for (int tag = 1; tag <= 3; tag++) OK(finish(ucp_tag_send_nbx(to[0], &seven, 4, tag, &plain)));
    UNTIL(ucp_tag_probe_nb(workers[1], 3, -1, 0, &(ucp_tag_recv_info_t){0}));
    CHECK(words[0] == 7 && words[1] == 7 && callbacks == 1);
    /* A message that is there completes the call. */
    ucp_tag_recv_info_t info = {0};
    ucp_request_param_t informed = {.op_attr_mask = UCP_OP_ATTR_FIELD_RECV_INFO, .recv_info.tag_info = &info};
    CHECK(!ucp_tag_recv_nbx(workers[1], &words[2], 4, 0, 0, &informed) && info.sender_tag == 3 && info.length == 4);
    informed.op_attr_mask |= UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
    EQUAL(UCS_PTR_STATUS(ucp_tag_recv_nbx(workers[1], &words[2], 4, 0, 0, &informed)), UCS_ERR_NO_RESOURCE);
    /* MPICH reads the outcome of a cancel as soon as the call returns. */
    void *request = ucp_tag_recv_nbx(workers[1], &words[3], 4, 4, -1, &called);
    ucp_request_cancel(workers[1], request);
    CHECK(callbacks == 2 && heard_status == UCS_ERR_CANCELED && finish(request) == UCS_ERR_CANCELED);
    /* Open MPI's blocking calls have their requests on the stack. */
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    OK(ucp_context_query(context, &attr));
    char *memory = memset(malloc(attr.request_size), 0xff, attr.request_size);
    ucp_request_param_t brought = {.op_attr_mask = UCP_OP_ATTR_FIELD_REQUEST, .request = memory + attr.request_size};
    CHECK(ucp_tag_recv_nbx(workers[1], &words[3], 2, 5, -1, &brought) == brought.request);
    OK(finish(ucp_tag_send_nbx(to[0], &seven, 4, 5, &plain)));
    UNTIL(ucp_request_is_completed(brought.request));
    EQUAL(ucp_tag_recv_request_test(brought.request, &info), UCS_ERR_MESSAGE_TRUNCATED);
    CHECK(info.sender_tag == 5 && info.length == 4);
    free(memory);
    /* Slots that callbacks free are used again. */
    ucp_request_param_t freeing = called;
    freeing.op_attr_mask |= UCP_OP_ATTR_FIELD_USER_DATA, freeing.user_data = &seven;
    for (int before = callbacks; callbacks < 5000; before++) {
        ucp_tag_recv_nbx(workers[1], &words[0], 4, 6, -1, &freeing);
        OK(finish(ucp_tag_send_nbx(to[0], &seven, 4, 6, &plain)));
        UNTIL(callbacks > before);
    }
    CHECK(slots_made < 1000);
    close_all();
}

/* Items of 24 bytes, 32 apart. It packs only whole ones, and only forwards. */
struct conversion {
    char *buffer;
    size_t count, packed;
};
static int conversions;

static void *start_unpack(void *unused, void *buffer, size_t count) {
    struct conversion *state = malloc(sizeof *state);
    (void)unused, conversions++, *state = (struct conversion){buffer, count, 0};
    return state;
}
static void *start_pack(void *unused, const void *buffer, size_t count) { return start_unpack(unused, (void *)buffer, count); }
static size_t packed_size(void *state) { return ((struct conversion *)state)->count * 24; }
static void end_conversion(void *state) { conversions--, free(state); }

static size_t pack_items(void *raw, size_t offset, void *place, size_t room) {
    struct conversion *state = raw;
    size_t first = offset / 24, count = room / 24 < state->count - first ? room / 24 : state->count - first;
    EQUAL(offset % 24, 0);
    for (size_t i = 0; i < count; i++) memcpy((char *)place + 24 * i, state->buffer + 32 * (first + i), 24);
    return count * 24;
}

/* Like MPICH's, it takes only whole items from a sender that has packed them whole. */
static bool is_packed_whole;
static ucs_status_t unpack_items(void *state, size_t offset, const void *bytes, size_t length) {
    if (is_packed_whole && (offset % 24 || length % 24)) return UCS_ERR_MESSAGE_TRUNCATED;
    for (size_t i = 0; i < length; i++) ((struct conversion *)state)->buffer[(offset + i) / 24 * 32 + (offset + i) % 24] = ((const char *)bytes)[i];
    return UCS_OK;
}

static void each_datatype_is_sent_to_each_other(void) {
    open_pair(UCS_THREAD_MODE_SINGLE);
    ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack_items, unpack_items, end_conversion};
    ucp_datatype_t generic;
    OK(ucp_dt_create_generic(&ops, NULL, &generic));
    for (size_t items = 1; items < 200000; items = items * 30 + 1)
        for (int shapes = 0; shapes < 9; shapes++) {
            char *bytes[2], *flat = pattern(24 * items, shapes);
            ucp_dt_iov_t pieces[2][3];
            void *requests[2];
            is_packed_whole = shapes % 3 == 2;
            for (int side = 1; side >= 0; side--) {
                int shape = side ? shapes / 3 : shapes % 3;
                char *own = bytes[side] = calloc(items, 32);
                if (!side && shape == 2) unpack_items(&(struct conversion){own, items, 0}, 0, flat, 24 * items);
                else if (!side) memcpy(own, flat, 24 * items);
                memcpy(pieces[side], (ucp_dt_iov_t[]){{own, 5}, {own + 5, 0}, {own + 5, 24 * items - 5}}, sizeof pieces[side]);
                ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE, .datatype = (ucp_datatype_t[]){ucp_dt_make_contig(24), ucp_dt_make_iov(), generic}[shape]};
                void *buffer = shape == 1 ? (void *)pieces[side] : own;
                size_t count = shape == 1 ? 3 : items;
                requests[side] = side ? ucp_tag_recv_nbx(workers[1], buffer, count, 1, -1, &param) : ucp_tag_send_nbx(to[0], buffer, count, 1, &param);
            }
            OK(finish(requests[0])), OK(finish(requests[1]));
            if (shapes / 3 == 2) pack_items(&(struct conversion){bytes[1], items, 0}, 0, memset(flat, 0, 24 * items), 24 * items);
            CHECK(has_pattern(shapes / 3 == 2 ? flat : bytes[1], 24 * items, shapes));
            EQUAL(conversions, 0);
            free(bytes[0]), free(bytes[1]), free(flat);
        }
    ucp_datatype_attr_t attr = {.field_mask = UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE | UCP_DATATYPE_ATTR_FIELD_COUNT | UCP_DATATYPE_ATTR_FIELD_BUFFER, .buffer = &ops, .count = 3};
    OK(ucp_dt_query(generic, &attr));
    EQUAL(attr.packed_size, 72);
    ucp_dt_destroy(generic);
    close_all();
}

/* What the handler was last given. It keeps the data if it may. */
static struct {
    int count;
    size_t header_length, length;
    void *data;
    ucp_am_recv_param_t param;
} active;

static ucs_status_t on_active(void *keeps, const void *header, size_t header_length, void *data, size_t length, const ucp_am_recv_param_t *param) {
    CHECK(has_pattern(header, header_length, 9));
    active.count++, active.header_length = header_length, active.length = length, active.data = data, active.param = *param;
    if (!(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV)) CHECK(has_pattern(data, length, 3));
    return keeps || param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV ? UCS_INPROGRESS : UCS_OK;
}

static void set_handler(ucp_worker_h worker, unsigned id, ucp_am_recv_callback_t handler, bool keeps) {
    ucp_am_handler_param_t param = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_FLAGS | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = id, .cb = handler, .flags = keeps ? UCP_AM_FLAG_PERSISTENT_DATA : 0, .arg = keeps ? &active : NULL};
    OK(ucp_worker_set_am_recv_handler(worker, &param));
}

static void on_fetched(void *request, ucs_status_t status, size_t length, void *data) { (void)request, (void)length, (void)data, OK(status); }

static void active_messages_keep_to_their_flags(void) {
    open_pair(UCS_THREAD_MODE_SINGLE);
    unsigned ids[] = {0, 65535}, flags[] = {0, UCP_AM_SEND_FLAG_REPLY, UCP_AM_SEND_FLAG_EAGER, UCP_AM_SEND_FLAG_RNDV};
    size_t header_lengths[] = {0, 20, 3000};
    char *header = pattern(3000, 9), *out = pattern(3 << 20, 3), *in = malloc(3 << 20);
    set_handler(workers[1], ids[0], on_active, false), set_handler(workers[1], ids[1], on_active, true);
    for (size_t i = 0; i < 2 * 4 * 3 * (COUNT(lengths) - 1); i++) {
        size_t keeps = i % 2, header_length = header_lengths[i / 8 % 3], length = lengths[1 + i / 24];
        ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = flags[i / 2 % 4]};
        void *send = ucp_am_send_nbx(to[0], ids[keeps], header, header_length, out, length, &param);
        UNTIL(active.count > (int)i);
        bool is_rendezvous = active.param.recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV;
        CHECK(active.length == length && active.header_length == header_length);
        CHECK(param.flags != (is_rendezvous ? UCP_AM_SEND_FLAG_EAGER : UCP_AM_SEND_FLAG_RNDV));
        if (param.flags == UCP_AM_SEND_FLAG_REPLY) CHECK(active.param.reply_ep == to[1]);
        if (keeps && !is_rendezvous) CHECK(has_pattern(active.data, length, 3));
        if ((is_rendezvous || keeps) && i / 8 % 3 == 1) {
            ucp_am_data_release(workers[1], active.data);
        } else if (is_rendezvous || keeps) {
            ucp_request_param_t never_at_once = {.op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FIELD_CALLBACK, .cb.recv_am = on_fetched};
            bool is_long = is_rendezvous && length > 100000 && header_length;
            void *receive = ucp_am_recv_data_nbx(workers[1], active.data, memset(in, 0, length), length, is_long ? &never_at_once : &plain);
            if (is_long && getenv("LD_PRELOAD")) EQUAL(ucp_request_check_status(receive), UCS_INPROGRESS);
            OK(finish(receive));
            CHECK(has_pattern(in, length, 3));
        }
        OK(finish(send));
    }
    free(header), free(out), free(in);
    close_all();
}

static ucs_status_t on_old_active(void *count, void *data, size_t length, ucp_ep_h reply, unsigned flags) {
    (void)reply, (void)flags;
    CHECK(length == lengths[(*(size_t *)count)++ * 3 % COUNT(lengths)] && has_pattern(data, length, 3));
    return UCS_OK;
}

static void ignore(void *request, ucs_status_t status) { (void)request, OK(status); }

static void old_handlers_get_whole_messages_in_order(void) {
    open_pair(UCS_THREAD_MODE_SINGLE);
    size_t count = 0;
    char *out = pattern(3 << 20, 3);
    void *sends[21];
    OK(ucp_worker_set_am_handler(workers[1], 4, on_old_active, &count, UCP_AM_FLAG_WHOLE_MSG));
    for (size_t i = 0; i < COUNT(sends); i++) sends[i] = ucp_am_send_nb(to[0], 4, out, lengths[i * 3 % COUNT(lengths)], ucp_dt_make_contig(1), ignore, 0);
    for (size_t i = 0; i < COUNT(sends); i++) OK(finish(sends[i]));
    UNTIL(count == COUNT(sends));
    free(out);
    close_all();
}

static size_t read_stream(ucp_ep_h from, char *room, size_t count, size_t unit, unsigned flags) {
    ucp_request_param_t param = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_DATATYPE, .flags = flags, .datatype = ucp_dt_make_contig(unit)};
    size_t length;
    void *request = ucp_stream_recv_nbx(from, room, count, &length, &param);
    if (UCS_PTR_IS_PTR(request)) UNTIL(ucp_stream_recv_request_test(request, &length) != UCS_INPROGRESS);
    OK(finish(request));
    return length;
}

static void streams_are_cut_anywhere_and_keep_to_their_endpoints(void) {
    open_pair(UCS_THREAD_MODE_SINGLE);
    size_t total = 0, filled = 0;
    char *out = pattern(8 << 20, 1), *in = malloc(8 << 20), word[8];
    ucp_ep_h second[2] = {connect_to(workers[0], workers[1]), connect_to(workers[1], workers[0])};
    OK(finish(ucp_stream_send_nbx(second[0], "second", 7, &plain)));
    /* No send waits for a receive. */
    for (size_t i = 0; i < 2 * COUNT(lengths); total += lengths[i++ / 2]) OK(finish(ucp_stream_send_nbx(to[0], out + total, lengths[i / 2], &plain)));
    for (size_t round = 0; filled < total; round++) {
        size_t wanted = 4 * (1 + round * round * round * 37 % 300000), got = 0;
        if (wanted > total - filled) wanted = total - filled;
        if (round % 4 == 3) {
            void *data;
            UNTIL((data = ucp_stream_recv_data_nb(to[1], &got)));
            memcpy(in + filled, data, got), ucp_stream_data_release(to[1], data);
        } else if (round % 4 == 2 && wanted % 4 == 0) {
            EQUAL((got = read_stream(to[1], in + filled, wanted / 4, 4, 0)) % 4, 0);
        } else {
            got = read_stream(to[1], in + filled, wanted, 1, round % 4 ? UCP_STREAM_RECV_FLAG_WAITALL : 0);
            CHECK(got > 0 && (got == wanted || round % 4 == 0));
        }
        filled += got;
    }
    CHECK(filled == total && has_pattern(in, total, 1));
    ucp_stream_poll_ep_t ready[4];
    CHECK(ucp_stream_worker_poll(workers[1], ready, 4, 0) == 1 && ready[0].ep == second[1]);
    CHECK(read_stream(second[1], word, 8, 1, 0) == 7 && !strcmp(word, "second"));
    free(out), free(in);
    close_all();
}

static void closing_one_endpoint_leaves_the_others_in_both_directions(void) {
    open_pair(UCS_THREAD_MODE_SINGLE);
    ucp_ep_h second[2] = {connect_to(workers[0], workers[1]), connect_to(workers[1], workers[0])};
    char word[8];
    size_t filled;
    void *waiting = ucp_stream_recv_nbx(second[1], word, 8, &filled, &plain);
    OK(finish(ucp_ep_close_nbx(second[0], &plain))), OK(finish(ucp_ep_close_nbx(second[1], &plain)));
    EQUAL(finish(waiting), UCS_ERR_CANCELED);
    pass(to[0], workers[1], 8);
    OK(finish(ucp_ep_close_nbx(to[0], &plain)));
    to[0] = NULL;
    pass(to[1], workers[0], 300001);
    close_all();
}
