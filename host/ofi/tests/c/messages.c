/* Tagged and untagged messages. */
#include <pthread.h>
#include <stdatomic.h>

#include "fabric.h"

enum { TAG = 0x51, DATA = 0x7eadbeef, FORMS = 6 };

/* Forms 0 and 1 are injections, and the odd ones carry data. */
static ssize_t send_in_form(int form, bool tagged, char *bytes, size_t length) {
    struct iovec pieces[] = {{bytes, length / 3}, {NULL, 0}, {bytes + length / 3, length - length / 3}};
    struct fi_msg plain = {pieces, NULL, 3, B, CONTEXT(1), DATA};
    struct fi_msg_tagged with_tag = {pieces, NULL, 3, B, TAG, 0, CONTEXT(1), DATA};
    switch (form) {
    case 0: return tagged ? RETRIED(fi_tinject(a.ep, bytes, length, B, TAG)) : RETRIED(fi_inject(a.ep, bytes, length, B));
    case 1: return tagged ? RETRIED(fi_tinjectdata(a.ep, bytes, length, DATA, B, TAG)) : RETRIED(fi_injectdata(a.ep, bytes, length, DATA, B));
    case 2: return tagged ? fi_tsend(a.ep, bytes, length, NULL, B, TAG, CONTEXT(1)) : fi_send(a.ep, bytes, length, NULL, B, CONTEXT(1));
    case 3: return tagged ? fi_tsenddata(a.ep, bytes, length, NULL, DATA, B, TAG, CONTEXT(1)) : fi_senddata(a.ep, bytes, length, NULL, DATA, B, CONTEXT(1));
    case 4: return tagged ? fi_tsendv(a.ep, pieces, NULL, 3, B, TAG, CONTEXT(1)) : fi_sendv(a.ep, pieces, NULL, 3, B, CONTEXT(1));
    default: return tagged ? fi_tsendmsg(a.ep, &with_tag, FI_REMOTE_CQ_DATA) : fi_sendmsg(a.ep, &plain, FI_REMOTE_CQ_DATA);
    }
}

static ssize_t receive_in_form(int form, bool tagged, char *room, size_t length) {
    struct iovec pieces[] = {{room, length / 2}, {room + length / 2, length - length / 2}};
    switch (form % 3) {
    case 0: return tagged ? fi_trecv(b.ep, room, length, NULL, A, TAG, 0, CONTEXT(2)) : fi_recv(b.ep, room, length, NULL, A, CONTEXT(2));
    case 1: return tagged ? fi_trecvv(b.ep, pieces, NULL, 2, A, TAG, 0, CONTEXT(2)) : fi_recvv(b.ep, pieces, NULL, 2, A, CONTEXT(2));
    default:
        if (tagged) return fi_trecvmsg(b.ep, &(struct fi_msg_tagged){pieces, NULL, 2, A, TAG, 0, CONTEXT(2), 0}, form % 2 ? FI_REMOTE_CQ_DATA : 0);
        return fi_recvmsg(b.ep, &(struct fi_msg){pieces, NULL, 2, A, CONTEXT(2), 0}, 0);
    }
}

CASE(messages_of_every_form_and_size_arrive) {
    size_t lengths[] = {0, 1, 1024, 1025, 300001};
    open_pair((options_t){0});
    for (size_t i = 0; i < 2 * FORMS * COUNT(lengths); i++) {
        size_t length = lengths[i / 2 / FORMS];
        int tagged = i % 2, form = i / 2 % FORMS;
        uint64_t kind = tagged ? FI_TAGGED : FI_MSG;
        if (form < 2 && length > a.info->tx_attr->inject_size) continue;
        char *bytes = pattern(length, i), *room = pattern(length, i + 1);
        OK(send_in_form(form, tagged, bytes, length));
        if (form < 2) memset(bytes, 0, length);
        OK(receive_in_form(form, tagged, room, length));
        struct fi_cq_tagged_entry entry = success(&b, 2);
        EQUAL(entry.flags, kind | FI_RECV | (form % 2 ? FI_REMOTE_CQ_DATA : 0));
        CHECK(entry.len == length && entry.data == (form % 2 ? DATA : 0) && entry.tag == (tagged ? TAG : 0));
        CHECK(has_pattern(room, length, i));
        if (form >= 2) EQUAL(success(&a, 1).flags, kind | FI_SEND);
        free(bytes), free(room);
    }
    expect_nothing(&a);
}

/* Strides of 1 and RECEIVES - 1 give the order of posting and its reverse. */
CASE(messages_are_reported_while_earlier_receives_wait) {
    enum { RECEIVES = 7 };
    open_pair((options_t){0});
    for (int stride = 1; stride < RECEIVES; stride++) {
        for (int together = 1; together <= RECEIVES; together += RECEIVES - 1) {
            int got[RECEIVES], seen = 0;
            for (int tag = 0; tag < RECEIVES; tag++) OK(fi_trecv(b.ep, &got[tag], sizeof *got, NULL, A, tag, 0, CONTEXT(2)));
            for (int sent = 1; sent <= RECEIVES; sent++) {
                int tag = (sent * stride + RECEIVES - 1) % RECEIVES;
                OK(RETRIED(fi_tinject(a.ep, &tag, sizeof tag, B, tag)));
                for (int left = sent % together ? 0 : together; left > 0; left--) {
                    int done = (int)success(&b, 2).tag;
                    CHECK(got[done] == done && !(seen >> done & 1) && (together > 1 || done == tag));
                    seen |= 1 << done;
                }
            }
            EQUAL(seen, (1 << RECEIVES) - 1);
            expect_nothing(&b);
        }
    }
}

CASE(messages_match_by_kind_source_and_mask) {
    char got[5] = "";
    open_pair((options_t){0});
    OK(RETRIED(fi_inject(a.ep, "u", 1, B)) || RETRIED(fi_tinject(a.ep, "x", 1, B, 0x1f)) || RETRIED(fi_tinject(a.ep, "y", 1, B, 0x2f)));
    expect_nothing(&b);
    OK(RETRIED(fi_tinject(b.ep, "s", 1, B, 0x2f)));
    OK(fi_trecv(b.ep, got, 1, NULL, B, 0, ~0ull, NULL));
    OK(fi_trecv(b.ep, got + 1, 1, NULL, A, 0x20, 0x0f, NULL));
    OK(fi_trecv(b.ep, got + 2, 1, NULL, FI_ADDR_UNSPEC, 0, ~0ull, NULL));
    OK(fi_recv(b.ep, got + 3, 1, NULL, FI_ADDR_UNSPEC, NULL));
    for (int i = 0; i < 4; i++) success(&b, 0);
    OK(strcmp(got, "syxu"));
}

CASE(messages_that_are_too_long_say_by_how_much) {
    open_pair((options_t){0});
    for (size_t length = 10; length < 2000000; length *= 100000) {
        char *bytes = pattern(length, 1), *room = pattern(length, 2), last = room[length - 3];
        OK(fi_trecv(b.ep, room, length - 3, NULL, A, TAG, 0, CONTEXT(2)));
        OK(fi_tsenddata(a.ep, bytes, length, NULL, DATA, B, TAG, CONTEXT(1)));
        struct fi_cq_err_entry error = failure(&b, 2, FI_ETRUNC);
        CHECK(error.len == length - 3 && error.olen == 3 && error.tag == TAG && error.data == DATA);
        CHECK(has_pattern(room, length - 3, 1) && room[length - 3] == last);
        success(&a, 1);
        free(bytes), free(room);
    }
}

static ssize_t look(uint64_t flags, int context, char *room, size_t length) {
    struct iovec piece = {room, length};
    return fi_trecvmsg(b.ep, &(struct fi_msg_tagged){&piece, NULL, !!room, A, TAG, 0, CONTEXT(context), 0}, flags);
}

CASE(messages_can_be_peeked_claimed_and_discarded) {
    size_t length = 100000;
    char *bytes = pattern(length, 1), *room = pattern(length, 2);
    open_pair((options_t){0});
    OK(look(FI_PEEK, 1, NULL, 0));
    /* An entry that was never initialised, as in fabtests. */
    struct fi_cq_err_entry error;
    memset(&error, 0x55, sizeof error);
    EQUAL(fi_cq_readerr(b.cq, &error, 0), 1);
    CHECK(error.op_context == CONTEXT(1) && error.err == FI_ENOMSG && error.err_data_size == 0);
    for (int i = 0; i < 3; i++) OK(fi_tsenddata(a.ep, bytes, length - i, NULL, DATA, B, TAG, NULL));
    OK(RETRIED(fi_inject(a.ep, NULL, 0, B)) || fi_recv(b.ep, NULL, 0, NULL, A, NULL));
    success(&b, 0);
    OK(look(FI_PEEK, 1, NULL, 0) || look(FI_PEEK | FI_CLAIM, 2, NULL, 0) || look(FI_PEEK | FI_CLAIM, 3, NULL, 0));
    OK(look(FI_PEEK | FI_DISCARD, 4, NULL, 0) || look(FI_PEEK, 5, NULL, 0));
    struct fi_cq_tagged_entry entry = success(&b, 1);
    CHECK(entry.len == length && entry.data == DATA && entry.tag == TAG);
    for (int i = 0; i < 3; i++) EQUAL(success(&b, 2 + i).len, length - i);
    failure(&b, 5, FI_ENOMSG);
    OK(look(FI_CLAIM, 3, room, length));
    CHECK(success(&b, 3).len == length - 1 && has_pattern(room, length - 1, 1));
    OK(look(FI_CLAIM | FI_DISCARD, 2, NULL, 0));
    EQUAL(success(&b, 2).tag, TAG);
    for (int i = 0; i < 3; i++) success(&a, 0);
    free(bytes), free(room);
}

CASE(messages_pass_a_cancelled_receive_by) {
    char first = 0, second = 0;
    open_pair((options_t){0});
    OK(fi_trecv(b.ep, &first, 1, NULL, A, TAG, 0, CONTEXT(1)) || fi_trecv(b.ep, &second, 1, NULL, A, TAG, 0, CONTEXT(2)));
    OK(fi_cancel(&b.ep->fid, CONTEXT(1)) || RETRIED(fi_tinject(a.ep, "x", 1, B, TAG)));
    failure(&b, 1, FI_ECANCELED);
    success(&b, 2);
    CHECK(first == 0 && second == 'x');
    OK(fi_cancel(&b.ep->fid, CONTEXT(2)));
    expect_nothing(&b);
}

static ssize_t post_multi(char *room, size_t length, int context) {
    return fi_recvmsg(b.ep, &(struct fi_msg){&(struct iovec){room, length}, NULL, 1, FI_ADDR_UNSPEC, CONTEXT(context), 0}, FI_MULTI_RECV);
}

CASE(messages_fill_multi_receive_buffers_in_turn) {
    static char first[100000], second[100], plain[8];
    char *bytes = pattern(sizeof first, 1);
    open_pair((options_t){0});
    OK(fi_setopt(&b.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &(size_t){10}, sizeof(size_t)));
    OK(post_multi(first, sizeof first, 1) || fi_recv(b.ep, plain, sizeof plain, NULL, A, CONTEXT(2)));
    OK(post_multi(second, sizeof second, 3) || post_multi(plain, sizeof plain, 4));
    struct {
        size_t length;
        int context;
        char *place;
        bool is_last;
    } steps[] = {{3, 1, first, false}, {99987, 1, first + 3, false}, {1, 1, first + 99990, true}, {8, 2, plain, false}, {0, 3, second, false}, {5, 3, second, false}};
    for (size_t i = 0; i < COUNT(steps); i++) OK(fi_send(a.ep, bytes, steps[i].length, NULL, B, NULL));
    for (size_t i = 0, taken = 0; i < COUNT(steps); i++) {
        /* The plain receive and the second buffer are posted together, so either may end first. */
        struct fi_cq_tagged_entry entry;
        while (fi_cq_read(b.cq, &entry, 1) != 1) progress();
        size_t step = 0;
        while (taken >> step & 1 || CONTEXT(steps[step].context) != entry.op_context) CHECK(++step < COUNT(steps));
        taken |= 1 << step;
        CHECK(entry.len == steps[step].length && entry.buf == steps[step].place && has_pattern(entry.buf, entry.len, 1));
        EQUAL(entry.flags, FI_MSG | FI_RECV | (steps[step].is_last ? FI_MULTI_RECV : 0));
    }
    for (int context = 4; context >= 3; context--) {
        OK(fi_cancel(&b.ep->fid, CONTEXT(context)));
        CHECK(failure(&b, context, FI_ECANCELED).flags & FI_MULTI_RECV);
    }
    free(bytes);
}

CASE(messages_are_counted_and_reported_selectively) {
    char room[3];
    open_pair((options_t){.bind_flags = FI_SELECTIVE_COMPLETION});
    for (int i = 0; i < 3; i++) OK(fi_trecv(b.ep, room + i, 1, NULL, A, TAG, 0, CONTEXT(i)));
    OK(RETRIED(fi_tinject(a.ep, "a", 1, B, TAG)) || fi_tsend(a.ep, "b", 1, NULL, B, TAG, CONTEXT(1)));
    OK(fi_control(&a.ep->fid, FI_SETOPSFLAG, &(uint64_t){FI_SEND | FI_COMPLETION}));
    OK(fi_tsend(a.ep, "cd", 2, NULL, B, TAG, CONTEXT(2)));
    success(&a, 2);
    failure(&b, 2, FI_ETRUNC);
    expect_nothing(&a), expect_nothing(&b);
    OK(memcmp(room, "abc", 3));
    CHECK(fi_cntr_read(a.sends) == 3 && fi_cntr_read(b.receives) == 2 && fi_cntr_readerr(b.receives) == 1);
    CHECK(fi_cntr_read(a.receives) == 0 && fi_cntr_read(a.writes) == 0);
}

CASE(messages_wait_for_their_match_if_asked_to) {
    uint64_t levels[] = {FI_MATCH_COMPLETE, FI_MATCH_COMPLETE | FI_INJECT};
    open_pair((options_t){0});
    for (size_t i = 0; i < COUNT(levels); i++) {
        char byte = 'x', got = 0;
        OK(fi_tsendmsg(a.ep, &(struct fi_msg_tagged){&(struct iovec){&byte, 1}, NULL, 1, B, TAG, 0, NULL, 0}, levels[i]));
        if (levels[i] & FI_INJECT) byte = 0;
        expect_nothing(&a);
        OK(look(0, 1, &got, 1));
        success(&b, 1), success(&a, 0);
        EQUAL(got, 'x');
    }
}

static void send_at_level(side_t *side, bool tagged, char *byte, uint64_t flags) {
    fi_addr_t to = side == &a ? B : A;
    struct iovec piece = {byte, 1};
    if (!flags) OK(tagged ? fi_tsend(side->ep, byte, 1, NULL, to, TAG, CONTEXT(1)) : fi_send(side->ep, byte, 1, NULL, to, CONTEXT(1)));
    else if (tagged) OK(fi_tsendmsg(side->ep, &(struct fi_msg_tagged){&piece, NULL, 1, to, TAG, 0, CONTEXT(1), 0}, flags));
    else OK(fi_sendmsg(side->ep, &(struct fi_msg){&piece, NULL, 1, to, CONTEXT(1), 0}, flags));
}

CASE(messages_wait_for_their_arrival_but_not_their_match_if_asked_to) {
    uint64_t levels[] = {FI_TRANSMIT_COMPLETE, FI_DELIVERY_COMPLETE, FI_DELIVERY_COMPLETE | FI_INJECT};
    for (size_t i = 0; i < 4 * COUNT(levels); i++) {
        bool tagged = i % 2, is_default = i / 2 % 2;
        uint64_t level = levels[i / 4], flags = is_default ? 0 : level;
        char byte = 'x', got = 0;
        open_pair((options_t){.tx_flags = is_default ? level : 0});
        send_at_level(&a, tagged, &byte, flags), send_at_level(&b, tagged, &byte, flags);
        success(&a, 1), success(&b, 1);
        OK(receive_in_form(0, tagged, &got, 1));
        success(&b, 2);
        EQUAL(got, 'x');

        byte = 'y';
        OK(receive_in_form(0, tagged, &got, 1));
        send_at_level(&a, tagged, &byte, flags);
        expect_nothing_alone(&a);
        /* Having its message, the receiver need make no further call. */
        success(&b, 2);
        EQUAL(got, 'y');
        EQUAL(fi_cq_sread(a.cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, 10000), 1);
        close_side(&a), close_side(&b);
    }
}

/* Over TCP, the long message cannot arrive while its sender makes no call. */
CASE(messages_pass_a_stalled_one_in_a_multi_receive_buffer) {
    enum { LONG = 4 << 20 };
    char *bytes = pattern(LONG, 1), *room = malloc(LONG + 4);
    struct fi_cq_tagged_entry entries[3];
    int count = 0;
    open_pair((options_t){0});
    OK(post_multi(room, LONG + 4, 1) || RETRIED(fi_inject(a.ep, "a", 1, B)));
    success(&b, 1);
    OK(fi_send(a.ep, bytes, LONG, NULL, B, NULL) || RETRIED(fi_inject(a.ep, "a", 1, B)));
    for (int i = 0; i < 20; i++) usleep(1000), fi_cq_read(b.cq, NULL, 0);
    OK(RETRIED(fi_inject(b.ep, "bb", 2, B)));
    do EQUAL(fi_cq_sread(b.cq, &entries[count], 1, NULL, 10000), 1);
    while (entries[count++].len != 2);
    while (count < 3) entries[count++] = success(&b, 1);
    for (int i = 0, from_a = 0; i < 3; i++) {
        if (entries[i].len == 2) OK(memcmp(entries[i].buf, "bb", 2));
        else if (from_a++) CHECK(entries[i].len == 1 && *(char *)entries[i].buf == 'a');
        else CHECK(entries[i].len == LONG && has_pattern(entries[i].buf, LONG, 1));
        EQUAL(!!(entries[i].flags & FI_MULTI_RECV), i == 2);
    }
    success(&a, 0);
    free(bytes), free(room);
}

/* The peer makes no progress, so the last ones cannot leave. */
CASE(shm_a_send_that_has_not_left_can_be_cancelled) {
    enum { SENDS = 200 };
    static char bytes[1000], room[sizeof bytes];
    open_pair((options_t){0});
    for (int i = 1; i <= SENDS; i++) OK(fi_tsend(a.ep, bytes, sizeof bytes, NULL, B, i, CONTEXT(i)));
    OK(fi_cancel(&a.ep->fid, CONTEXT(SENDS - 1)));
    for (int i = 1; i <= SENDS; i++) {
        if (i == SENDS - 1) continue;
        OK(fi_trecv(b.ep, room, sizeof room, NULL, A, 0, ~0ull, NULL));
        EQUAL(success(&b, 0).tag, i);
    }
    int successes = 0, failures = 0;
    while (successes + failures < SENDS) {
        ssize_t status = fi_cq_read(a.cq, &(struct fi_cq_tagged_entry){0}, 1);
        if (status == -FI_EAVAIL) failure(&a, SENDS - 1, FI_ECANCELED), failures++;
        successes += status == 1;
    }
    EQUAL(failures, 1);
}

CASE(messages_are_reported_in_the_queue_of_their_direction) {
    struct fi_cq_tagged_entry entry;
    fi_addr_t source = 0;
    char got = 0;
    open_pair((options_t){.has_two_queues = true});
    OK(fi_trecv(a.ep, &got, 1, NULL, B, TAG, 0, CONTEXT(1)) || fi_tsend(b.ep, "x", 1, NULL, A, TAG, CONTEXT(2)));
    while (!got) {
        EQUAL(fi_cq_read(a.sent, &entry, 1), -FI_EAGAIN);
        EQUAL(fi_cq_read(b.cq, &entry, 1), -FI_EAGAIN);
    }
    EQUAL(fi_cq_readfrom(a.cq, &entry, 1, &source), 1);
    CHECK(entry.op_context == CONTEXT(1) && got == 'x' && source == FI_ADDR_NOTAVAIL);
    source = 0;
    EQUAL(fi_cq_sreadfrom(b.sent, &entry, 1, &source, NULL, -1), 1);
    CHECK(entry.op_context == CONTEXT(2) && source == FI_ADDR_NOTAVAIL);
}

CASE(messages_are_reported_in_each_format) {
    size_t words[] = {[FI_CQ_FORMAT_CONTEXT] = 1, [FI_CQ_FORMAT_MSG] = 3, [FI_CQ_FORMAT_DATA] = 5, [FI_CQ_FORMAT_TAGGED] = 6};
    for (size_t format = 1; format < COUNT(words); format++) {
        uint64_t entries[3 * 6], *next = entries, wanted[] = {7, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA, 0, 0, DATA, TAG};
        memset(entries, 0xff, sizeof entries);
        open_pair((options_t){.format = format});
        for (int i = 0; i < 3; i++) OK(RETRIED(fi_tinjectdata(b.ep, NULL, 0, DATA, B, TAG)) || fi_trecv(b.ep, NULL, 0, NULL, B, TAG, 0, CONTEXT(7)));
        for (ssize_t left = 2, count; left > 0;)
            if ((count = fi_cq_sread(b.cq, next, left, NULL, -1)) > 0) left -= count, next += count * words[format];
        for (size_t i = 0; i < COUNT(entries); i++) EQUAL(entries[i], i < 2 * words[format] ? wanted[i % words[format]] : ~0ull);
        close_side(&a), close_side(&b);
    }
}

/* Far more than the peer's window holds, and it wants the last one first. */
CASE(messages_injected_in_a_flood_need_no_receive) {
    int count = 12000, number;
    open_pair((options_t){0});
    for (int i = 0; i < count; i++) OK(RETRIED(fi_tinject(a.ep, &i, sizeof i, B, i == count - 1)));
    for (int i = -1; i < count - 1; i++) {
        OK(fi_trecv(b.ep, &number, sizeof number, NULL, A, i < 0, 0, NULL));
        success(&b, 0);
        EQUAL(number, (i + count) % count);
    }
    expect_nothing(&a);
}

enum { THREADS = 4, ROUNDS = 300 };
static atomic_int arrived[THREADS];

static void *swap_numbers(void *argument) {
    uintptr_t thread = (uintptr_t)argument;
    side_t *side = thread % 2 ? &b : &a;
    for (int round = 0, number; round < ROUNDS; round++) {
        OK(fi_trecv(side->ep, &number, sizeof number, NULL, FI_ADDR_UNSPEC, thread, 0, argument));
        OK(RETRIED_ALONE(fi_tinject(side->ep, &round, sizeof round, !(thread % 2), thread ^ 1)));
        struct fi_cq_tagged_entry entry;
        while (arrived[thread] == round)
            if (fi_cq_sread(side->cq, &entry, 1, NULL, 1) == 1) arrived[(uintptr_t)entry.op_context]++;
        EQUAL(number, round);
    }
    return NULL;
}

/* With FI_THREAD_DOMAIN each side has one thread, but control calls may still come from any. */
CASE(messages_pass_between_threads_beside_control_calls) {
    for (uintptr_t count = 2; count <= THREADS; count += 2) {
        pthread_t threads[THREADS];
        open_pair((options_t){.threading = count == 2 ? FI_THREAD_DOMAIN : FI_THREAD_SAFE});
        for (uintptr_t i = 0; i < count; i++) arrived[i] = 0;
        for (uintptr_t i = 0; i < count; i++) OK(pthread_create(&threads[i], NULL, swap_numbers, (void *)i));
        while (arrived[0] < ROUNDS) OK(fi_close(&expose(&a, threads, sizeof threads, FI_REMOTE_READ)->fid)), usleep(100);
        for (uintptr_t i = 0; i < count; i++) OK(pthread_join(threads[i], NULL));
        close_side(&a), close_side(&b);
    }
}

enum { QUESTIONS = 6000 };
/* What precedes an answer, or is wrong with it. */
enum { PLAIN, AFTER_UNTAGGED, AFTER_TAGGED, TOO_LONG, UNREPORTED, ANSWER_KINDS };

/* Only this side works meanwhile. */
static ssize_t poll_alone(side_t *side, struct fi_cq_tagged_entry *entry) {
    ssize_t status;
    while ((status = fi_cq_read(side->cq, entry, 1)) == -FI_EAGAIN) {}
    return status;
}

static void receive_int(side_t *side, int *room, uint64_t tag, int context, uint64_t flags) {
    struct iovec piece = {room, sizeof *room};
    OK(fi_trecvmsg(side->ep, &(struct fi_msg_tagged){&piece, NULL, 1, FI_ADDR_UNSPEC, tag, 0, CONTEXT(context), 0}, flags));
}

static void *answer_questions(void *unused) {
    for (int round = 0, answer[2] = {0}; round < QUESTIONS; round++) {
        int kind = round % ANSWER_KINDS;
        for (int parts = kind == AFTER_UNTAGGED ? 2 : 1; parts > 0; parts--) {
            receive_int(&b, answer, TAG, 0, FI_COMPLETION);
            EQUAL(poll_alone(&b, &(struct fi_cq_tagged_entry){0}), 1);
        }
        if (kind == AFTER_UNTAGGED) OK(RETRIED_ALONE(fi_inject(b.ep, answer, sizeof *answer, A)));
        if (kind == AFTER_TAGGED || kind == UNREPORTED) OK(RETRIED_ALONE(fi_tinject(b.ep, answer, sizeof *answer, A, TAG + 1)));
        if (kind != UNREPORTED) OK(RETRIED_ALONE(fi_tinjectdata(b.ep, answer, kind == TOO_LONG ? sizeof answer : sizeof *answer, round, A, TAG)));
    }
    return unused;
}

static void ask_question(int round, bool is_selective) {
    int kind = round % ANSWER_KINDS, before = -1, answer = -1;
    struct fi_cq_tagged_entry entry;
    struct iovec piece = {&before, sizeof before};
    if (kind == AFTER_UNTAGGED) OK(fi_recvmsg(a.ep, &(struct fi_msg){&piece, NULL, 1, B, CONTEXT(1), 0}, FI_COMPLETION));
    if (kind == AFTER_TAGGED || kind == UNREPORTED) receive_int(&a, &before, TAG + 1, 1, kind == UNREPORTED ? 0 : FI_COMPLETION);
    if (kind != UNREPORTED) receive_int(&a, &answer, TAG, 2, FI_COMPLETION);
    /* After two sends, one poll may take two messages. */
    for (int parts = kind == AFTER_UNTAGGED ? 2 : 1; parts > 0; parts--) OK(RETRIED_ALONE(fi_tinject(a.ep, &round, sizeof round, B, TAG)));

    if (kind == UNREPORTED && is_selective) {
        while (before != round) EQUAL(fi_cq_read(a.cq, &entry, 1), -FI_EAGAIN);
    } else if (kind != PLAIN && kind != TOO_LONG) {
        CHECK(poll_alone(&a, &entry) == 1 && entry.op_context == CONTEXT(1) && before == round);
    }
    if (kind == TOO_LONG) {
        struct fi_cq_err_entry error = {0};
        CHECK(poll_alone(&a, &entry) == -FI_EAVAIL && fi_cq_readerr(a.cq, &error, 0) == 1);
        CHECK(error.op_context == CONTEXT(2) && error.err == FI_ETRUNC && error.olen == sizeof answer && answer == round);
    } else if (kind != UNREPORTED) {
        CHECK(poll_alone(&a, &entry) == 1 && entry.op_context == CONTEXT(2) && answer == round);
        CHECK(entry.len == sizeof answer && entry.buf == &answer && entry.tag == TAG && entry.data == (uint64_t)round);
        EQUAL(entry.flags, FI_TAGGED | FI_RECV | FI_REMOTE_CQ_DATA);
    }
}

/* On two cores, many of these arrive in the middle of a read. */
CASE(messages_that_answer_at_once_are_reported_like_any_other) {
    for (int is_selective = 0; is_selective < 2; is_selective++) {
        pthread_t thread;
        open_pair((options_t){.threading = FI_THREAD_DOMAIN, .bind_flags = is_selective ? FI_SELECTIVE_COMPLETION : 0});
        OK(pthread_create(&thread, NULL, answer_questions, NULL));
        for (int round = 0; round < QUESTIONS; round++) ask_question(round, is_selective);
        OK(pthread_join(thread, NULL));
        if (is_selective) EQUAL(fi_cntr_read(a.receives), QUESTIONS / ANSWER_KINDS * 6);
        expect_nothing(&a);
        close_side(&a), close_side(&b);
    }
}
