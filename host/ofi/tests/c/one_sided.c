/* Reads, writes and atomics. */
#include "fabric.h"

#define AT(pointer) ((uint64_t)(uintptr_t)(pointer))
#define ALL_ACCESS (FI_REMOTE_READ | FI_REMOTE_WRITE)

CASE(one_sided_writes_are_there_when_they_complete) {
    size_t lengths[] = {0, 8, 1024, 300001};
    char *target = pattern(300002, 0);
    open_pair((options_t){0});
    struct fid_mr *region = expose(&b, target, 300002, ALL_ACCESS);
    uint64_t key = fi_mr_key(region), at = AT(++target), writes = 0;
    for (size_t i = 0; i < 6 * COUNT(lengths); i++) {
        size_t length = lengths[i / 6], form = i % 6;
        if (form < 2 && length > a.info->tx_attr->inject_size) continue;
        char *bytes = pattern(length, i + 1);
        struct iovec pieces[] = {{bytes, length / 3}, {bytes + length / 3, length - length / 3}};
        struct fi_msg_rma call = {pieces, NULL, 2, B, &(struct fi_rma_iov){at, length, key}, 1, CONTEXT(1), 77};
        if (form == 0) OK(fi_inject_write(a.ep, bytes, length, B, at, key));
        if (form == 1) OK(fi_inject_writedata(a.ep, bytes, length, 77, B, at, key));
        if (form == 2) OK(fi_write(a.ep, bytes, length, NULL, B, at, key, CONTEXT(1)));
        if (form == 3) OK(fi_writedata(a.ep, bytes, length, NULL, 77, B, at, key, CONTEXT(1)));
        if (form == 4) OK(fi_writev(a.ep, pieces, NULL, 2, B, at, key, CONTEXT(1)));
        if (form == 5) OK(fi_writemsg(a.ep, &call, FI_REMOTE_CQ_DATA));
        if (form < 2) memset(bytes, 0, length);
        /* The target has done nothing yet. */
        EQUAL(fi_cntr_wait(a.writes, ++writes, 2), -FI_ETIMEDOUT);
        if (form % 2) {
            struct fi_cq_tagged_entry entry = success(&b, 0);
            CHECK(entry.flags == (FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA) && entry.data == 77 && entry.len == length);
            CHECK(has_pattern(target, length, i + 1));
        }
        while (fi_cntr_read(a.writes) < writes) progress();
        CHECK(has_pattern(target, length, i + 1));
        if (form >= 2) EQUAL(success(&a, 1).flags, FI_RMA | FI_WRITE);

        memset(bytes, 0, length);
        if (form % 3 == 0) OK(fi_read(a.ep, bytes, length, NULL, B, at, key, CONTEXT(1)));
        if (form % 3 == 1) OK(fi_readv(a.ep, pieces, NULL, 2, B, at, key, CONTEXT(1)));
        if (form % 3 == 2) OK(fi_readmsg(a.ep, &call, 0));
        EQUAL(success(&a, 1).flags, FI_RMA | FI_READ);
        CHECK(has_pattern(bytes, length, i + 1) && fi_cntr_read(a.reads) == writes);
        free(bytes);
    }
    expect_nothing(&b);
    OK(fi_close(&region->fid));
    free(--target);
}

CASE(one_sided_access_beyond_a_key_fails_and_changes_nothing) {
    uint64_t target[2] = {0}, one = 1;
    open_pair((options_t){0});
    struct fid_mr *open = expose(&b, target, 8, ALL_ACCESS), *readable = expose(&b, target, 8, FI_REMOTE_READ), *local = expose(&b, target, 8, FI_RECV);
    EQUAL(fi_write(a.ep, &one, 8, NULL, B, AT(target), fi_mr_key(readable), NULL), -FI_EACCES);
    EQUAL(fi_atomic(a.ep, &one, 1, NULL, B, AT(target), fi_mr_key(readable), FI_UINT64, FI_SUM, NULL), -FI_EACCES);
    EQUAL(fi_read(a.ep, &one, 8, NULL, B, AT(target), fi_mr_key(local), NULL), -FI_EACCES);
    uint64_t key = fi_mr_key(open);
    EQUAL(fi_atomic(a.ep, &one, 1, NULL, B, AT(target) + 2, key, FI_UINT32, FI_SUM, NULL), -FI_EINVAL);
    /* First past the end of the region, and then inside it after it was closed. */
    for (int i = 1; i >= 0; i--) {
        OK(fi_write(a.ep, &one, 8, NULL, B, AT(target + i), key, CONTEXT(1)));
        failure(&a, 1, FI_EACCES);
        OK(fi_read(a.ep, &one, 8, NULL, B, AT(target + i), key, CONTEXT(2)));
        failure(&a, 2, FI_EACCES);
        OK(fi_atomic(a.ep, &one, 1, NULL, B, AT(target + i), key, FI_UINT64, FI_MAX, CONTEXT(3)));
        failure(&a, 3, FI_EACCES);
        if (i) OK(fi_close(&open->fid));
    }
    CHECK(target[0] == 0 && target[1] == 0 && one == 1);
    CHECK(fi_cntr_readerr(a.writes) == 4 && fi_cntr_readerr(a.reads) == 2 && fi_cntr_read(a.writes) == 0);
    OK(fi_close(&readable->fid) || fi_close(&local->fid));
}

CASE(one_sided_memory_that_cannot_be_written_is_only_read) {
    static const uint64_t constant = 7;
    uint64_t value = 1;
    open_pair((options_t){0});
    struct fid_mr *region = expose(&b, (void *)&constant, 8, FI_REMOTE_READ);
    OK(fi_fetch_atomic(a.ep, NULL, 1, NULL, &value, NULL, B, AT(&constant), fi_mr_key(region), FI_UINT64, FI_ATOMIC_READ, NULL));
    success(&a, 0);
    EQUAL(value, 7);
    /* A damaged key, which has lost the bit that lets the initiator refuse. */
    uint64_t key = fi_mr_key(region) & ~(1ull << 30);
    OK(fi_write(a.ep, &value, 8, NULL, B, AT(&constant), key, NULL));
    failure(&a, 0, FI_EACCES);
    OK(fi_atomic(a.ep, &value, 1, NULL, B, AT(&constant), key, FI_UINT64, FI_SUM, NULL));
    failure(&a, 0, FI_EACCES);
    OK(fi_close(&region->fid));
}

CASE(one_sided_memory_that_cannot_be_read_takes_every_update) {
    uint64_t target[2] = {1, 2}, operands[] = {0, 4};
    struct fid_mr *region;
    open_pair((options_t){0});
    OK(fi_mr_regv(b.domain, &(struct iovec){target, sizeof target}, 1, FI_REMOTE_WRITE, 0, 0, 0, &region, NULL));
    OK(fi_mr_bind(region, &b.ep->fid, 0) || fi_mr_enable(region));
    OK(fi_atomic(a.ep, operands, 2, NULL, B, AT(target), fi_mr_key(region), FI_UINT64, FI_BOR, NULL));
    success(&a, 0);
    CHECK(target[0] == 1 && target[1] == 6);
    OK(fi_close(&region->fid));
}

/* As many as the endpoint advertises. Each waits for the one before, and the second half fails. */
CASE(shm_a_full_queue_of_loops_drains) {
    uint64_t target = 0;
    open_pair((options_t){0});
    struct fid_mr *region = expose(&b, &target, 8, ALL_ACCESS);
    uint64_t count = a.info->tx_attr->size, failures = 0;
    for (uint64_t i = 1; i <= count; i++) OK(fi_atomic(a.ep, &i, 1, NULL, B, AT(&target), fi_mr_key(region), FI_UINT64, FI_MAX, CONTEXT(i)));
    for (uint64_t i = 1; i <= count / 2; i++) success(&a, i);
    EQUAL(target, count / 2);
    OK(fi_close(&region->fid));
    close_side(&b);
    for (uint64_t i = count / 2 + 1; i <= count; i++) failures += failure(&a, i, FI_ECONNRESET).flags == (FI_ATOMIC | FI_WRITE);
    EQUAL(failures, count / 2);
}

#define APPLIED(op, x, y) \
    (op == FI_MIN ? (y < x ? y : x) : op == FI_MAX ? (y > x ? y : x) : op == FI_SUM ? x + y : op == FI_LOR ? x || y : op == FI_LAND ? x && y \
     : op == FI_BOR ? x | y : op == FI_BAND ? x & y : op == FI_LXOR ? !x != !y : op == FI_BXOR ? x ^ y : op == FI_ATOMIC_READ ? x : y)

#define TRY_EVERY_OPERATION(type, datatype) \
    for (int op = FI_MIN; op <= FI_ATOMIC_WRITE; op++) { \
        type before[] = {0, 0, 6, -6, 3, -1}, operands[] = {0, -5, 0, 5, 12, -9}, old[6], *target = (type *)memory; \
        size_t count; \
        memcpy(target, before, sizeof before); \
        int status = fi_fetch_atomic(a.ep, operands, 6, NULL, old, NULL, B, AT(target), key, datatype, op, NULL); \
        EQUAL(status, op == FI_PROD ? -FI_EOPNOTSUPP : 0); \
        EQUAL(fi_fetch_atomicvalid(a.ep, datatype, op, &count), status); \
        if (status) continue; \
        EQUAL(success(&a, 0).flags, FI_ATOMIC | FI_READ); \
        for (int i = 0; i < 6; i++) EQUAL(old[i], before[i]), EQUAL(target[i], APPLIED(op, before[i], operands[i])); \
    }

CASE(one_sided_atomics_compute_what_c_does) {
    uint64_t memory[6];
    struct fi_atomic_attr attr;
    open_pair((options_t){0});
    struct fid_mr *region = expose(&b, memory, sizeof memory, ALL_ACCESS);
    uint64_t key = fi_mr_key(region);
    TRY_EVERY_OPERATION(int32_t, FI_INT32)
    TRY_EVERY_OPERATION(uint32_t, FI_UINT32)
    TRY_EVERY_OPERATION(int64_t, FI_INT64)
    TRY_EVERY_OPERATION(uint64_t, FI_UINT64)
    size_t most[2];
    OK(fi_atomicvalid(a.ep, FI_INT32, FI_MAX, most) || fi_compare_atomicvalid(a.ep, FI_UINT64, FI_CSWAP, most + 1));
    CHECK(most[0] == 128 && most[1] == 128);
    EQUAL(fi_atomicvalid(a.ep, FI_INT32, FI_ATOMIC_READ, most), -FI_EOPNOTSUPP);
    EQUAL(fi_compare_atomicvalid(a.ep, FI_UINT64, FI_CSWAP_LT, most), -FI_EOPNOTSUPP);
    OK(fi_query_atomic(a.domain, FI_DOUBLE, FI_ATOMIC_WRITE, &attr, 0));
    CHECK(attr.size == 8 && attr.count == 128);
    EQUAL(fi_query_atomic(a.domain, FI_DOUBLE, FI_SUM, &attr, 0), -FI_EOPNOTSUPP);
    EQUAL(fi_query_atomic(a.domain, FI_INT8, FI_SUM, &attr, 0), -FI_EOPNOTSUPP);
    EQUAL(fi_atomic(a.ep, memory, 129, NULL, B, AT(memory), key, FI_INT32, FI_SUM, NULL), -FI_EMSGSIZE);
    OK(fi_close(&region->fid));
}

/* Nothing is awaited between the calls, and the two loops each need a second try. */
CASE(one_sided_atomics_of_every_form_keep_their_order) {
    int64_t target = 1, old[6], values[] = {10, 100, 1000, 900, 1, 2, 3, 4, 5, 6};
    struct fi_ioc in[10], out[6];
    for (int i = 0; i < 10; i++) in[i] = (struct fi_ioc){values + i, 1}, out[i % 6] = (struct fi_ioc){old + i % 6, 1};
    open_pair((options_t){0});
    struct fid_mr *region = expose(&b, &target, 8, ALL_ACCESS);
    uint64_t key = fi_mr_key(region), at = AT(&target);
    struct fi_rma_ioc remote = {at, 1, key};
#define MESSAGE(operand, op) &(struct fi_msg_atomic){in + operand, NULL, 1, B, &remote, 1, FI_INT64, op, NULL, 0}
    OK(fi_inject_atomic(a.ep, values, 1, B, at, key, FI_INT64, FI_MAX));
    OK(fi_atomic(a.ep, values + 1, 1, NULL, B, at, key, FI_INT64, FI_SUM, NULL));
    OK(fi_atomicv(a.ep, in + 2, NULL, 1, B, at, key, FI_INT64, FI_SUM, NULL));
    OK(fi_fetch_atomic(a.ep, NULL, 1, NULL, old, NULL, B, at, key, FI_INT64, FI_ATOMIC_READ, NULL));
    OK(fi_atomicmsg(a.ep, MESSAGE(3, FI_MIN), 0));
    OK(fi_fetch_atomicv(a.ep, in + 4, NULL, 1, out + 1, NULL, 1, B, at, key, FI_INT64, FI_SUM, NULL));
    OK(fi_fetch_atomicmsg(a.ep, MESSAGE(5, FI_ATOMIC_WRITE), out + 2, NULL, 1, 0));
    OK(fi_compare_atomic(a.ep, values + 6, 1, NULL, values + 5, NULL, old + 3, NULL, B, at, key, FI_INT64, FI_CSWAP, NULL));
    OK(fi_compare_atomicv(a.ep, in + 7, NULL, 1, in + 5, NULL, 1, out + 4, NULL, 1, B, at, key, FI_INT64, FI_CSWAP, NULL));
    OK(fi_compare_atomicmsg(a.ep, MESSAGE(9, FI_CSWAP), in + 6, NULL, 1, out + 5, NULL, 1, 0));
    for (int i = 0; i < 9; i++) success(&a, 0);
    OK(memcmp(old, (int64_t[]){1110, 900, 901, 2, 3, 3}, sizeof old));
    CHECK(target == 6 && fi_cntr_read(a.writes) == 4 && fi_cntr_read(a.reads) == 6);
    OK(fi_close(&region->fid));
}
