/* Closing objects that are in use, and injections that nothing else drives. */
#include "fabric.h"

#define AT(pointer) ((uint64_t)(uintptr_t)(pointer))

CASE(closing_a_region_ignores_a_send_that_does_not_name_it) {
    size_t length = 1 << 20;
    char *bytes = pattern(length, 1), *room = malloc(length);
    open_pair((options_t){0});
    struct fid_mr *region = expose(&a, bytes, length, FI_REMOTE_READ);
    OK(fi_tsend(a.ep, bytes, length, NULL, B, 0, NULL) || fi_close(&region->fid));
    OK(fi_trecv(b.ep, room, length, NULL, A, 0, 0, NULL));
    success(&b, 0), success(&a, 0);
    CHECK(has_pattern(room, length, 1));
    free(bytes), free(room);
}

CASE(closing_an_endpoint_fails_a_send_that_it_never_matched) {
    open_pair((options_t){0});
    OK(fi_tsendmsg(a.ep, &(struct fi_msg_tagged){.addr = B}, FI_MATCH_COMPLETE));
    expect_nothing(&b);
    close_side(&b);
    failure(&a, 0, FI_ECONNRESET);
}

CASE(closing_an_endpoint_delivers_its_injections_to_a_sibling) {
    uint64_t target[2] = {0, 1}, five = 5;
    open_pair((options_t){0});
    struct fid_mr *region = expose(&a, target, sizeof target, FI_REMOTE_WRITE);
    struct fid_ep *ep = sibling();
    OK(fi_inject_write(ep, &five, 8, A, AT(target), fi_mr_key(region)));
    OK(fi_inject_atomic(ep, &five, 1, A, AT(target + 1), fi_mr_key(region), FI_UINT64, FI_MAX));
    OK(fi_close(&ep->fid));
    CHECK(target[0] == 5 && target[1] == 5);
    OK(fi_close(&region->fid));
}

/* A rank is its own target, so only the injecting calls can have applied anything. */
CASE(closing_is_not_needed_for_injected_atomics_to_drain) {
    uint64_t target = 0, one = 1;
    open_pair((options_t){0});
    struct fid_mr *region = expose(&a, &target, 8, FI_REMOTE_WRITE);
    for (int i = 0; i < 5000; i++) OK(RETRIED_ALONE(fi_inject_atomic(a.ep, &one, 1, A, AT(&target), fi_mr_key(region), FI_UINT64, FI_SUM)));
    CHECK(target > 3000);
    while (target < 5000) progress();
    OK(fi_close(&region->fid));
}

CASE(closing_an_endpoint_fails_injections_to_it_under_their_endpoints_context) {
    uint64_t target = 0, one = 1;
    open_pair((options_t){0});
    struct fid_mr *region = expose(&b, &target, 8, FI_REMOTE_WRITE);
    OK(fi_write(a.ep, &one, 8, NULL, B, AT(&target), fi_mr_key(region), NULL));
    success(&a, 0);
    OK(fi_inject_write(a.ep, &one, 8, B, AT(&target), fi_mr_key(region)));
    OK(fi_inject_atomic(a.ep, &one, 1, B, AT(&target), fi_mr_key(region), FI_UINT64, FI_MAX));
    OK(fi_close(&region->fid));
    close_side(&b);
    for (int i = 0; i < 2; i++) {
        struct fi_cq_err_entry error = {0};
        EQUAL(fi_cq_sread(a.cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, 10000), -FI_EAVAIL);
        CHECK(fi_cq_readerr(a.cq, &error, 0) == 1 && error.op_context == CONTEXT(ENDPOINT));
    }
}

CASE(closing_a_region_fails_no_transfer_that_waits_for_a_look_up) {
    char byte = 'x', got = 0;
    open_pair((options_t){.name_room = FI_NAME_MAX});
    struct fid_mr *from = expose(&a, &byte, 1, FI_SEND), *to = expose(&b, &got, 1, FI_RECV);
    OK(fi_trecv(b.ep, &got, 1, fi_mr_desc(to), A, 0, 0, NULL) || fi_close(&to->fid));
    OK(fi_tsend(a.ep, &byte, 1, fi_mr_desc(from), B, 0, NULL) || fi_close(&from->fid));
    byte = 0;
    success(&a, 0), success(&b, 0);
    EQUAL(got, 'x');
}
