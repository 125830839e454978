/* Tagged messages. Both ranks send, and each seeds its pattern with its rank. */
#include "suite.h"

static memlane_request_t send_block(block_t from, size_t length, uint64_t tag, const memlane_options_t *options) {
    memlane_request_t request;
    OK(memlane_send(worker, peer, tag, from.address, length, options, &request));
    return request;
}

static bool has_arrived(memlane_worker_t *self, void *tag) {
    return memlane_probe(self, peer, *(uint64_t *)tag, MEMLANE_EXACT_TAG, NULL, NULL) == MEMLANE_OK;
}

static void await_message(uint64_t tag) { OK(memlane_worker_wait_until(worker, has_arrived, &tag, PATIENCE)); }

static void plain_and_truncated(block_t out, size_t length) {
    block_t in = block(length, 100);
    memlane_request_t receive, send = send_block(out, length, 0x1234, NULL);
    memlane_completion_t cut = {.size = sizeof cut};
    OK(memlane_receive(worker, peer, 0x1234, MEMLANE_EXACT_TAG, in.address, length - 5, NULL, &receive));
    FAILS(memlane_request_wait(worker, receive, PATIENCE, &cut), TRUNCATED, "");
    CHECK(cut.status == MEMLANE_ERROR_TRUNCATED && cut.length == length && cut.tag == 0x1234);
    CHECK(holds(in, 0, length - 5, !rank) && holds(in, length - 5, 5, 100 + length - 5));
    finish(send);

    OK(memlane_receive(worker, MEMLANE_ANY_SOURCE, 0x1200, 0xff00, in.address, length, NULL, &receive));
    finish(send_block(out, length, 0x1256, NULL));
    memlane_completion_t got = finish(receive);
    CHECK(got.length == length && got.tag == 0x1256 && got.source == peer && got.flags == 0);
    CHECK(holds(in, 0, length, !rank));
    discard(in);
}

static void with_options(block_t out, size_t length) {
    block_t in = block(length, 100);
    uint64_t hint = strcmp(kind, "host") ? MEMLANE_OP_AFTER_STREAM : MEMLANE_OP_HOST_MEMORY;
    memlane_options_t sending = {.size = sizeof sending, .channel = 3, .immediate = 99};
    memlane_options_t receiving = {.size = sizeof receiving, .channel = 3, .flags = hint};
    sending.flags = MEMLANE_OP_SYNCHRONOUS | MEMLANE_OP_IMMEDIATE | hint;
    memlane_request_t receive, send = send_block(out, length, 5, &sending);
    while (memlane_probe(worker, peer, 0, MEMLANE_ANY_TAG, &receiving, NULL) == MEMLANE_EMPTY) memlane_worker_wait(worker, 1000000);
    CHECK(memlane_probe(worker, peer, 0, MEMLANE_ANY_TAG, NULL, NULL) == MEMLANE_EMPTY);
    CHECK(memlane_request_test(worker, send, NULL) == MEMLANE_PENDING);
    barrier();
    OK(memlane_receive(worker, peer, 5, MEMLANE_EXACT_TAG, in.address, length, &receiving, &receive));
    memlane_completion_t got = finish(receive);
    CHECK(got.flags == MEMLANE_COMPLETION_IMMEDIATE && got.immediate == 99 && holds(in, 0, length, !rank));
    finish(send);
    discard(in);
}

/* Every other item of the sender's goes into the second half of the receiver's, then the first. */
static void shapes(block_t out, size_t length) {
    size_t width = length / 8;
    block_t in = block(4 * width, 100);
    memlane_options_t strided = {.size = sizeof strided, .flags = MEMLANE_OP_STRIDED, .count = 4, .stride = 2 * width};
    memlane_options_t listed = {.size = sizeof listed, .flags = MEMLANE_OP_IOVEC};
    memlane_iovec_t pieces[] = {{in.address + 2 * width, 2 * width}, {in.address, 2 * width}};
    memlane_request_t receive;
    OK(memlane_receive(worker, peer, 6, MEMLANE_EXACT_TAG, pieces, 2, &listed, &receive));
    memset(pieces, 0, sizeof pieces);
    finish(send_block(out, width, 6, &strided));
    CHECK(finish(receive).length == 4 * width);
    for (size_t item = 0; item < 4; item++) CHECK(holds(in, (item + 2) % 4 * width, width, !rank + item * 2 * width));
    discard(in);
}

/* The packed form of a message is its bytes from last to first. */
typedef struct {
    char *bytes;
    size_t length, refused_from;
} mirror_t;

static memlane_status_t pack_mirror(void *argument, size_t offset, void *bytes, size_t length) {
    const mirror_t *mirror = argument;
    for (size_t i = 0; i < length; i++) ((char *)bytes)[i] = mirror->bytes[mirror->length - 1 - offset - i];
    return offset + length > mirror->refused_from ? -77 : MEMLANE_OK;
}

static memlane_status_t unpack_mirror(void *argument, size_t offset, const void *bytes, size_t length) {
    const mirror_t *mirror = argument;
    for (size_t i = 0; i < length; i++) mirror->bytes[mirror->length - 1 - offset - i] = ((const char *)bytes)[i];
    return MEMLANE_OK;
}

static void packed(block_t out, size_t length) {
    block_t in = block(length, 100);
    mirror_t source = {malloc(length), length, length}, target = {malloc(length), length, length};
    memlane_packer_t sending = {.size = sizeof sending, .pack = pack_mirror, .argument = &source};
    memlane_packer_t receiving = {.size = sizeof receiving, .unpack = unpack_mirror, .argument = &target};
    memlane_options_t options = {.size = sizeof options, .flags = MEMLANE_OP_PACKED};
    memlane_request_t send, receive;
    OK(memlane_allocation_read(out.allocation, 0, source.bytes, length));
    FAILS(memlane_send(worker, peer, 9, NULL, length, &options, &send), INVALID_ARGUMENT, "`buffer` is null");
    OK(memlane_receive(worker, peer, 9, MEMLANE_EXACT_TAG, &receiving, length, &options, &receive));
    OK(memlane_send(worker, peer, 9, &sending, length, &options, &send));
    CHECK(finish(receive).length == length);
    finish(send);
    OK(memlane_allocation_write(in.allocation, 0, target.bytes, length));
    CHECK(holds(in, 0, length, !rank));

    source.refused_from = length - 1;
    OK(memlane_receive(worker, peer, 9, MEMLANE_EXACT_TAG, in.address, length, NULL, &receive));
    OK(memlane_send(worker, peer, 9, &sending, length, &options, &send));
    FAILS(memlane_request_wait(worker, send, PATIENCE, NULL), INVALID_ARGUMENT, "`pack` returned -77");
    FAILS(memlane_request_wait(worker, receive, PATIENCE, NULL), PEER_FAILED, "`pack` returned -77");
    free(source.bytes), free(target.bytes);
    discard(in);
}

static void claimed(block_t out, size_t length) {
    block_t in = block(length, 100);
    memlane_request_t receive, sends[] = {send_block(out, length, 7, NULL), send_block(out, length, 8, NULL)};
    memlane_completion_t found = {.size = sizeof found};
    memlane_message_t kept, dropped;
    const void *data;
    size_t held;
    await_message(8);
    OK(memlane_claim(worker, peer, 7, MEMLANE_EXACT_TAG, NULL, &found, &kept));
    CHECK(found.length == length && found.tag == 7);
    CHECK(memlane_claim(worker, peer, 7, MEMLANE_EXACT_TAG, NULL, NULL, &dropped) == MEMLANE_EMPTY);
    OK(memlane_claim(worker, peer, 8, MEMLANE_EXACT_TAG, NULL, NULL, &dropped));
    CHECK(memlane_message_data(worker, kept, &data, &held) == (length == SMALL ? MEMLANE_OK : MEMLANE_EMPTY));
    if (data) {
        OK(memlane_allocation_write(in.allocation, 0, data, held));
        CHECK(holds(in, 0, length, !rank));
        discard(in);
        in = block(length, 100);
    }
    OK(memlane_message_release(worker, dropped));
    FAILS(memlane_message_release(worker, dropped), INVALID_ARGUMENT, "message");
    OK(memlane_message_receive(worker, kept, in.address, length, NULL, &receive));
    CHECK(finish(receive).tag == 7 && holds(in, 0, length, !rank));
    finish(sends[0]);
    finish(sends[1]);
    discard(in);
}

void test_tagged(void) {
    block_t out = block(LARGE, rank);
    void (*const cases[])(block_t, size_t) = {plain_and_truncated, with_options, shapes, packed, claimed};
    for (size_t i = 0; i < 2 * sizeof cases / sizeof *cases; i++) {
        cases[i / 2](out, i % 2 ? LARGE : SMALL);
        barrier();
    }
    discard(out);
}
