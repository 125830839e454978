/* Costs that must grow no faster than the work, and calls that must not wait. */
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "fabric.h"

static double seconds(clockid_t clock) {
    struct timespec now;
    OK(clock_gettime(clock, &now));
    return now.tv_sec + now.tv_nsec / 1e9;
}

/* The context of the n-th of `count` operations to end. */
static int nth(int n, int count, bool is_reversed) { return 1 + (is_reversed ? count - 1 - n : n); }

/* Ten times the work may take thirty times the CPU time, in either order. */
static void check_growth(void (*work)(int count, bool is_reversed), int count) {
    for (int is_reversed = 0; is_reversed < 2; is_reversed++) {
        double costs[2];
        for (int i = 0; i < 2; i++) {
            open_pair((options_t){0});
            double start = seconds(CLOCK_THREAD_CPUTIME_ID);
            work(i ? 10 * count : count, is_reversed);
            close_side(&a), close_side(&b);
            costs[i] = seconds(CLOCK_THREAD_CPUTIME_ID) - start;
        }
        fprintf(stderr, "%.4f s, then %.4f s\n", costs[0], costs[1]);
        CHECK(costs[1] < 30 * costs[0]);
    }
}

/* Each cancel is followed by another receive, which is cancelled too. */
static void cancel_all(int count, bool is_reversed) {
    for (int i = 0; i < count; i++) {
        int context = nth(i, count, is_reversed);
        OK(fi_cancel(&b.ep->fid, CONTEXT(context)));
        failure(&b, context, FI_ECANCELED);
        OK(fi_trecv(b.ep, NULL, 0, NULL, A, 0, 0, NULL) || fi_cancel(&b.ep->fid, NULL));
        failure(&b, 0, FI_ECANCELED);
    }
}

static void cancel_tagged(int count, bool is_reversed) {
    for (int i = 1; i <= count; i++) OK(fi_trecv(b.ep, NULL, 0, NULL, A, i, 0, CONTEXT(i)));
    cancel_all(count, is_reversed);
}

static void cancel_behind_multi(int count, bool is_reversed) {
    static char room[8];
    OK(fi_recvmsg(b.ep, &(struct fi_msg){&(struct iovec){room, sizeof room}, NULL, 1, FI_ADDR_UNSPEC, CONTEXT(-1), 0}, FI_MULTI_RECV));
    for (int i = 1; i <= count; i++) OK(fi_recv(b.ep, NULL, 0, NULL, A, CONTEXT(i)));
    cancel_all(count, is_reversed);
}

static void close_regions(int count, bool is_reversed) {
    struct fid_mr **regions = calloc(count + 1, sizeof *regions);
    for (int i = 1; i <= count; i++) regions[i] = expose(&a, regions + i, 8, FI_REMOTE_WRITE);
    for (int i = 0; i < count; i++) OK(fi_close(&regions[nth(i, count, is_reversed)]->fid));
    free(regions);
}

/* The short name of a peer that does not exist: a head with a CRC-32, a kind, and a digest. */
static void invent_name(unsigned char name[FI_NAME_MAX], int number) {
    uint32_t sum = ~0u;
    memset(name, 0, FI_NAME_MAX);
    memcpy(name, "ML\1", 3), name[8] = 1, memcpy(name + 9, &number, sizeof number);
    for (int bit = 64; bit < 8 * FI_NAME_MAX; bit++) sum = sum >> 1 ^ ((sum ^ name[bit / 8] >> bit % 8) & 1 ? 0xedb88320 : 0);
    sum = ~sum, memcpy(name + 4, &sum, sizeof sum);
}

static void remove_rows(int count, bool is_reversed) {
    unsigned char name[FI_NAME_MAX];
    for (int i = 1; i <= count; i++) invent_name(name, i), EQUAL(insert(&a, (char *)name), B + i);
    for (int i = 0; i < count; i++) OK(fi_av_remove(a.av, &(fi_addr_t){B + nth(i, count, is_reversed)}, 1, 0));
}

/* The look-up fails only once the queue is read. */
static void cancel_deferred_sends(int count, bool is_reversed) {
    unsigned char name[FI_NAME_MAX];
    invent_name(name, 0);
    fi_addr_t nobody = insert(&a, (char *)name);
    for (int i = 1; i <= count; i++) OK(fi_tsend(a.ep, NULL, 0, NULL, nobody, 0, CONTEXT(i)));
    for (int i = 0; i < count; i++) OK(fi_cancel(&a.ep->fid, CONTEXT(nth(i, count, is_reversed))));
    for (int i = 0; i < count; i++) failure(&a, nth(i, count, is_reversed), FI_ECANCELED);
}

/* Each maximum waits for the one before it. Reversed, most change nothing. */
static void hold_atomics(int count, bool is_reversed) {
    uint64_t target = 0;
    struct fid_mr *region = expose(&b, &target, 8, FI_REMOTE_WRITE | FI_REMOTE_READ);
    for (int i = 0; i < count; i++)
        OK(fi_atomic(a.ep, &(uint64_t){nth(i, count, is_reversed)}, 1, NULL, B, (uintptr_t)&target, fi_mr_key(region), FI_UINT64, FI_MAX, NULL));
    for (int i = 0; i < count; i++) success(&a, 0);
    EQUAL(target, count);
    OK(fi_close(&region->fid));
}

CASE(scale_of_cancelling_receives) { check_growth(cancel_tagged, 5000); }
CASE(scale_of_cancelling_behind_a_multi_receive) { check_growth(cancel_behind_multi, 5000); }
CASE(scale_of_cancelling_sends_during_a_look_up) { check_growth(cancel_deferred_sends, 5000); }
CASE(scale_of_regions) { check_growth(close_regions, 2000); }
CASE(scale_of_address_vectors) { check_growth(remove_rows, 5000); }
CASE(scale_of_atomics_that_wait_their_turn) { check_growth(hold_atomics, 2000); }

/* The peer takes nothing in. Other processes may delay any call, but hardly one in every attempt. */
CASE(messages_are_injected_without_waiting_for_the_peer) {
    enum { MESSAGES = 200 };
    static char bytes[1024];
    double longest = 1;
    for (int attempt = 0; longest > 0.002; attempt++) {
        CHECK(attempt < 100);
        open_pair((options_t){0});
        longest = 0;
        int accepted = 0;
        for (int i = 0; i < MESSAGES; i++) {
            double start = seconds(CLOCK_MONOTONIC);
            ssize_t status = fi_tinject(a.ep, bytes, sizeof bytes, B, 0);
            double time = seconds(CLOCK_MONOTONIC) - start;
            if (status != -FI_EAGAIN) OK(status), accepted++;
            if (time > longest) longest = time;
        }
        for (int i = 0; i < accepted; i++) OK(fi_trecv(b.ep, bytes, sizeof bytes, NULL, A, 0, 0, NULL)), success(&b, 0);
        close_side(&a), close_side(&b);
    }
}

static fi_addr_t nobody;
static ssize_t post_receive(void) { return fi_trecv(a.ep, NULL, 0, NULL, B, 1, 0, NULL); }
static ssize_t post_untagged(void) { return fi_recv(a.ep, NULL, 0, NULL, B, NULL); }
static ssize_t post_copy(void) {
    return fi_tsendmsg(a.ep, &(struct fi_msg_tagged){&(struct iovec){(char[1024]){0}, 1024}, NULL, 1, B, 2, 0, NULL, 0}, FI_INJECT | FI_TRANSMIT_COMPLETE);
}
static ssize_t post_deferred(void) { return fi_tsend(a.ep, NULL, 0, NULL, nobody, 0, NULL); }

/* Lets the process have this much more data. Returns the limit before. */
static struct rlimit limit_data(long mebibytes) {
    long pages;
    struct rlimit usual;
    FILE *sizes = fopen("/proc/self/statm", "r");
    CHECK(fscanf(sizes, "%*d %*d %*d %*d %*d %ld", &pages) == 1);
    OK(fclose(sizes) || getrlimit(RLIMIT_DATA, &usual));
    OK(setrlimit(RLIMIT_DATA, &(struct rlimit){pages * getpagesize() + (mebibytes << 20), usual.rlim_max}));
    return usual;
}

/* Calls `post` under a limit on data until it is refused. */
static void exhaust(ssize_t (*post)(void), long mebibytes) {
    struct rlimit usual = limit_data(mebibytes);
    long count = 0;
    ssize_t status;
    while (!(status = post())) count++;
    OK(setrlimit(RLIMIT_DATA, &usual));
    EQUAL(status, -FI_ENOMEM);
    CHECK(count > 1000);
    fprintf(stderr, "refused after %ld\n", count);
}

CASE(scale_ends_with_an_error_when_memory_runs_out) {
    unsigned char name[FI_NAME_MAX];
    invent_name(name, 0);
    for (long mebibytes = 40; mebibytes < 130; mebibytes += 40) {
        open_pair((options_t){0}), exhaust(post_receive, mebibytes), close_side(&b), close_side(&a);
        open_pair((options_t){0}), exhaust(post_untagged, mebibytes), close_side(&b), close_side(&a);
        open_pair((options_t){0}), exhaust(post_copy, mebibytes), close_side(&b), close_side(&a);
        open_pair((options_t){0}), nobody = insert(&a, (char *)name);
        exhaust(post_deferred, mebibytes), close_side(&b), close_side(&a);
        open_pair((options_t){0});
        OK(fi_recvmsg(a.ep, &(struct fi_msg){&(struct iovec){name, sizeof name}, NULL, 1, FI_ADDR_UNSPEC, NULL, 0}, FI_MULTI_RECV));
        exhaust(post_untagged, mebibytes), close_side(&b), close_side(&a);
    }
}

/* Many writers finish while the target is away. That, short of memory, then finds all their data at once. */
CASE(remote_writes_lose_no_entry_when_memory_is_short) {
    enum { WRITERS = 64, EACH = 400 };
    static uint64_t target;
    static bool is_reported[WRITERS * EACH];
    struct fid_ep *writers[WRITERS];
    open_pair((options_t){0});
    struct fid_mr *region = expose(&b, &target, sizeof target, FI_REMOTE_WRITE);
    for (int i = 0; i < WRITERS; i++) {
        OK(fi_write(writers[i] = sibling(), &target, 8, NULL, B, (uintptr_t)&target, fi_mr_key(region), NULL));
        success(&a, 0);
    }
    for (int data = 0; data < WRITERS * EACH; data++)
        OK(fi_writedata(writers[data / EACH], &target, 8, NULL, data, B, (uintptr_t)&target, fi_mr_key(region), NULL));
    fi_cq_read(a.cq, NULL, 0);
    for (int i = 0; i < 10; i++) expect_nothing_alone(&b);
    for (int i = 0; i < WRITERS * EACH; i++) EQUAL(fi_cq_sread(a.cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, 10000), 1);
    struct rlimit usual = limit_data(8);
    for (int i = 0; i < WRITERS * EACH; i++) {
        struct fi_cq_tagged_entry entry;
        EQUAL(fi_cq_sread(b.cq, &entry, 1, NULL, 5000), 1);
        CHECK(entry.data < COUNT(is_reported) && !is_reported[entry.data]);
        is_reported[entry.data] = true;
    }
    OK(setrlimit(RLIMIT_DATA, &usual) || fi_close(&region->fid));
    for (int i = 0; i < WRITERS; i++) OK(fi_close(&writers[i]->fid));
}
