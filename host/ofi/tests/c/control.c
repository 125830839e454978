/* Hints, objects and names. */
#include <pthread.h>
#include <rdma/fi_collective.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include "fabric.h"

static int ask(struct fi_info *hints, struct fi_info **info) {
    int status = fi_getinfo(API, NULL, NULL, 0, hints, info);
    fi_freeinfo(hints);
    return status;
}

#define REFUSED(change) (hints = new_hints(), hints->change, EQUAL(ask(hints, &info), -FI_ENODATA))

CASE(control_offers_only_what_it_does) {
    struct fi_info *hints, *info;
    REFUSED(caps |= FI_SOURCE);
    REFUSED(caps |= FI_RMA_EVENT);
    REFUSED(caps |= FI_FENCE);
    REFUSED(caps |= FI_COLLECTIVE);
    REFUSED(addr_format = FI_SOCKADDR_IN);
    REFUSED(ep_attr->type = FI_EP_MSG);
    REFUSED(ep_attr->tx_ctx_cnt = FI_SHARED_CONTEXT);
    REFUSED(ep_attr->max_order_waw_size = 1025);
    REFUSED(domain_attr->data_progress = FI_PROGRESS_AUTO);
    REFUSED(domain_attr->mr_mode &= ~FI_MR_ENDPOINT);
    REFUSED(domain_attr->cq_data_size = 9);
    REFUSED(domain_attr->name = strdup("other"));
    REFUSED(tx_attr->msg_order = FI_ORDER_WAW);
    REFUSED(tx_attr->inject_size = 1025);
    REFUSED(tx_attr->op_flags = FI_COMMIT_COMPLETE);

    hints = new_hints();
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    hints->ep_attr->max_order_waw_size = 1024;
    OK(ask(hints, &info));
    CHECK(info->domain_attr->threading == FI_THREAD_DOMAIN && info->ep_attr->max_order_waw_size == 1024);
    fi_freeinfo(info);

    hints = new_hints();
    hints->caps = FI_TAGGED | FI_SEND;
    OK(ask(hints, &info));
    EQUAL(info->caps, FI_TAGGED | FI_SEND | FI_LOCAL_COMM | FI_REMOTE_COMM);
    EQUAL(info->domain_attr->threading, FI_THREAD_SAFE);
    EQUAL(info->domain_attr->mr_mode, 0);
    /* No utility provider has put itself on top. */
    CHECK(!info->next && !strcmp(info->fabric_attr->prov_name, "memlane"));
    fi_freeinfo(info);
}

CASE(control_refuses_the_rest_with_a_code) {
    struct fid_cq *cq;
    struct fid_av *av;
    struct fid_ep *ep;
    struct fid_pep *pep;
    struct fid_mr *mr;
    char byte = 0;
    open_pair((options_t){0});
    EQUAL(fi_passive_ep(a.fabric, a.info, &pep, NULL), -FI_ENOSYS);
    EQUAL(fi_scalable_ep(a.domain, a.info, &ep, NULL), -FI_ENOSYS);
    EQUAL(fi_connect(a.ep, b.name, NULL, 0), -FI_ENOSYS);
    EQUAL(fi_barrier(a.ep, 0, NULL), -FI_ENOSYS);
    EQUAL(fi_cq_open(a.domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_FD}, &cq, NULL), -FI_ENOSYS);
    EQUAL(fi_av_open(a.domain, &(struct fi_av_attr){.name = "shared"}, &av, NULL), -FI_ENOSYS);
    EQUAL(fi_setopt(&a.ep->fid, FI_OPT_ENDPOINT, FI_OPT_TX_SIZE, &byte, 1), -FI_ENOPROTOOPT);
    EQUAL(fi_ep_bind(a.ep, &a.cq->fid, FI_SEND), -FI_EOPBADSTATE);
    struct fi_mr_attr foreign = {.mr_iov = &(struct iovec){&byte, 1}, .iov_count = 1, .iface = FI_HMEM_ZE};
    EQUAL(fi_mr_regattr(a.domain, &foreign, 0, &mr), -FI_EOPNOTSUPP);

    EQUAL(fi_tsend(a.ep, &byte, 1, NULL, 2, 0, NULL), -FI_EINVAL);
    EQUAL(fi_tsend(a.ep, &byte, 1, NULL, FI_ADDR_UNSPEC, 0, NULL), -FI_EINVAL);
    EQUAL(fi_tsend(a.ep, NULL, 1, NULL, B, 0, NULL), -FI_EINVAL);
    EQUAL(fi_inject_write(a.ep, NULL, 1, B, 0, 0), -FI_EINVAL);
    EQUAL(fi_tinject(a.ep, a.name, 1025, B, 0), -FI_EMSGSIZE);
    EQUAL(fi_tsendmsg(a.ep, &(struct fi_msg_tagged){0}, FI_FENCE), -FI_EBADFLAGS);
    EQUAL(fi_trecvmsg(a.ep, &(struct fi_msg_tagged){0}, FI_CLAIM), -FI_EINVAL);
    expect_nothing(&a);

    struct fid *busy[] = {&a.fabric->fid, &a.domain->fid, &a.av->fid, &a.cq->fid, &a.reads->fid};
    for (size_t i = 0; i < COUNT(busy); i++) EQUAL(fi_close(busy[i]), -FI_EBUSY);
    OK(fi_endpoint(a.domain, a.info, &ep, NULL));
    EQUAL(fi_ep_bind(ep, &b.cq->fid, FI_SEND), -FI_EDOMAIN);
    OK(fi_close(&ep->fid));
}

CASE(control_reads_back_what_was_set) {
    size_t minimum = 77, length = sizeof minimum;
    uint64_t flags = FI_RECV | FI_COMPLETION;
    open_pair((options_t){0});
    OK(fi_setopt(&a.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum, length));
    minimum = 0;
    OK(fi_getopt(&a.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum, &length));
    CHECK(minimum == 77 && length == sizeof minimum);
    EQUAL(fi_getopt(&a.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum, &(size_t){1}), -FI_ETOOSMALL);
    OK(fi_control(&a.ep->fid, FI_SETOPSFLAG, &flags));
    flags = FI_RECV;
    OK(fi_control(&a.ep->fid, FI_GETOPSFLAG, &flags));
    EQUAL(flags, FI_COMPLETION);
    OK(fi_cntr_seterr(a.reads, 5));
    CHECK(fi_cntr_readerr(a.reads) == 5 && fi_cntr_read(a.reads) == 0);
}

CASE(control_names_of_both_lengths_work) {
    for (size_t room = 0; room <= FI_NAME_MAX; room += FI_NAME_MAX) {
        char names[3 * 1024], text[64], byte;
        fi_addr_t addresses[3];
        int codes[3];
        open_side(&a, (options_t){.name_room = room}), open_side(&b, (options_t){.name_room = room});
        size_t length = a.name_length;
        EQUAL(length, room ? 64 : 1024);
        memcpy(names, a.name, length), memcpy(names + length, a.name, length), memcpy(names + 2 * length, b.name, length);
        names[length + 20] ^= 1;
        EQUAL(fi_av_insert(a.av, names, 3, addresses, FI_SYNC_ERR, codes), 2);
        CHECK(addresses[0] == A && addresses[1] == FI_ADDR_NOTAVAIL && addresses[2] == B);
        CHECK(codes[0] == 0 && codes[1] == FI_EINVAL && codes[2] == 0);
        OK(fi_av_lookup(a.av, B, names, &length));
        CHECK(length == b.name_length && !memcmp(names, b.name, length));
        CHECK(!strncmp(fi_av_straddr(a.av, b.name, text, &(size_t){sizeof text}), "memlane://", 10));

        /* A row lasts as long as any insertion of it, and then another peer can have it. */
        EQUAL(insert(&a, a.name), A);
        OK(fi_av_remove(a.av, &(fi_addr_t){A}, 1, 0));
        OK(RETRIED(fi_tinject(a.ep, "a", 1, A, 0)));
        OK(fi_av_remove(a.av, (fi_addr_t[]){A, B}, 2, 0));
        EQUAL(fi_tinject(a.ep, "?", 1, A, 0), -FI_EINVAL);
        OK(RETRIED(fi_tinject(a.ep, "b", 1, insert(&a, b.name), 0)));
        OK(fi_trecv(b.ep, &byte, 1, NULL, FI_ADDR_UNSPEC, 0, 0, NULL));
        success(&b, 0);
        EQUAL(byte, 'b');
        close_side(&a), close_side(&b);
    }
}

static void *signal_later(void *queue) {
    usleep(20000);
    OK(fi_cq_signal((struct fid_cq *)queue));
    return NULL;
}

static atomic_int waiters;

static void *wait_for_signal(void *queue) {
    waiters++;
    EQUAL(fi_cq_sread(queue, &(struct fi_cq_tagged_entry){0}, 1, NULL, -1), -FI_EAGAIN);
    return NULL;
}

CASE(control_a_signal_ends_every_wait) {
    pthread_t threads[2];
    open_pair((options_t){.threading = FI_THREAD_SAFE});
    for (int i = 0; i < 2; i++) OK(pthread_create(&threads[i], NULL, wait_for_signal, a.cq));
    while (waiters < 2) usleep(1000);
    /* Nothing shows that a thread has begun to wait. */
    sleep(1);
    OK(fi_cq_signal(a.cq));
    for (int i = 0; i < 2; i++) OK(pthread_join(threads[i], NULL));
}

CASE(control_waits_end) {
    struct fi_cq_tagged_entry entry;
    struct fid_eq *events;
    pthread_t thread;
    open_pair((options_t){0});
    EQUAL(fi_cq_sread(a.cq, &entry, 1, NULL, 5), -FI_EAGAIN);
    EQUAL(fi_cntr_wait(a.reads, 1, 5), -FI_ETIMEDOUT);
    OK(fi_cntr_set(a.reads, 4) || fi_cntr_add(a.reads, 3) || fi_cntr_adderr(a.reads, 2));
    OK(fi_cntr_wait(a.reads, 7, -1));
    CHECK(fi_cntr_read(a.reads) == 7 && fi_cntr_readerr(a.reads) == 2);
    OK(pthread_create(&thread, NULL, signal_later, a.cq));
    EQUAL(fi_cq_sread(a.cq, &entry, 1, NULL, -1), -FI_EAGAIN);
    OK(pthread_join(thread, NULL));
    OK(fi_eq_open(a.fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_UNSPEC}, &events, NULL));
    EQUAL(fi_eq_sread(events, &(uint32_t){0}, &entry, sizeof entry, 1, 0), -FI_EAGAIN);
    OK(fi_close(&events->fid));
}

/* Forks. The parent opens `a` and the child `b`, and each has the other at address 0. */
static pid_t split(void) {
    int up[2], down[2];
    char name[FI_NAME_MAX];
    OK(pipe(up) || pipe(down));
    pid_t child = fork();
    side_t *side = child ? &a : &b;
    if (!child) alarm(60);
    open_side(side, (options_t){.name_room = sizeof name});
    EQUAL(write(child ? down[1] : up[1], side->name, sizeof name), sizeof name);
    EQUAL(read(child ? up[0] : down[0], name, sizeof name), sizeof name);
    EQUAL(insert(side, name), 0);
    OK(close(up[0]) || close(up[1]) || close(down[0]) || close(down[1]));
    return child;
}

CASE(peers_a_death_fails_what_names_the_peer) {
    char *large = pattern(1 << 20, 1), byte;
    pid_t child = split();
    if (!child) {
        OK(RETRIED(fi_tinject(b.ep, "!", 1, 0, 1)));
        for (;;) progress();
    }
    OK(fi_trecv(a.ep, &byte, 1, NULL, 0, 1, 0, CONTEXT(1)));
    success(&a, 1);
    OK(fi_trecv(a.ep, &byte, 1, NULL, FI_ADDR_UNSPEC, 2, 0, CONTEXT(3)));
    OK(fi_trecv(a.ep, &byte, 1, NULL, 0, 2, 0, CONTEXT(2)));
    OK(fi_tsend(a.ep, large, 1 << 20, NULL, 0, 2, CONTEXT(2)));
    OK(kill(child, SIGKILL));
    failure(&a, 2, FI_ECONNRESET);
    struct fi_cq_err_entry error = failure(&a, 2, FI_ECONNRESET);
    CHECK(strstr(fi_cq_strerror(a.cq, error.prov_errno, error.err_data, NULL, 0), "failed on"));
    EQUAL(RETRIED(fi_tinject(a.ep, "?", 1, 0, 0)), -FI_ECONNRESET);
    expect_nothing(&a);
    EQUAL(waitpid(child, NULL, 0), child);
    free(large);
}

/* The child's directory has gone by the time the parent first names it. */
static void outlive(int count, int waiting) {
    int status;
    pid_t child = split();
    if (!child) {
        for (int i = 0; i < count; i++) OK(RETRIED(fi_tinject(b.ep, &i, sizeof i, 0, 1)));
        close_side(&b);
        _exit(0);
    }
    while (!waitpid(child, &status, waiting)) progress();
    OK(status);
    for (int i = 0, number; i < count; i++) {
        OK(fi_trecv(a.ep, &number, sizeof number, NULL, 0, 1, 0, NULL));
        success(&a, 0);
        EQUAL(number, i);
    }
}

CASE(peers_injections_leave_before_their_endpoint_closes) { outlive(3000, WNOHANG); }
CASE(shm_a_peer_is_known_by_a_connection_that_was_never_accepted) { outlive(1, 0); }

CASE(peers_one_that_ended_unheard_is_unreachable) {
    pid_t child = split();
    if (!child) _exit(0);
    EQUAL(waitpid(child, NULL, 0), child);
    EQUAL(fi_tinject(a.ep, "?", 1, 0, 0), -FI_EAGAIN);
    OK(fi_tsend(a.ep, "?", 1, NULL, 0, 0, CONTEXT(2)) || fi_trecv(a.ep, NULL, 0, NULL, 0, 0, 0, CONTEXT(1)));
    failure(&a, 2, FI_EHOSTUNREACH), failure(&a, 1, FI_EHOSTUNREACH);
    EQUAL(RETRIED(fi_tinject(a.ep, "?", 1, 0, 0)), -FI_EHOSTUNREACH);
}

/* The child's directory does not answer while the child is stopped. Then it sends back what it gets. */
CASE(peers_a_look_up_holds_up_no_call_and_no_other_peer) {
    char got[5] = "";
    pid_t child = split();
    if (!child) {
        raise(SIGSTOP);
        for (int i = 0; i < 3; i++) {
            OK(fi_trecv(b.ep, got, 1, NULL, 0, 1, 0, NULL));
            success(&b, 0);
            OK(RETRIED(fi_tinject(b.ep, got, 1, 0, 1)));
        }
        close_side(&b);
        _exit(0);
    }
    EQUAL(waitpid(child, NULL, WUNTRACED), child);
    OK(fi_trecv(a.ep, got, 1, NULL, 0, 1, 0, NULL) || fi_trecv(a.ep, NULL, 0, NULL, 0, 1, 0, CONTEXT(4)));
    for (int i = 1; i < 4; i++) OK(fi_trecv(a.ep, got + i, 1, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
    for (int i = 0; i < 3; i++) OK(fi_tsend(a.ep, &"xyz"[i], 1, NULL, 0, 1, NULL));
    EQUAL(fi_tinject(a.ep, "?", 1, 0, 1), -FI_EAGAIN);
    EQUAL(fi_inject_write(a.ep, "?", 1, 0, 0, 0), -FI_EAGAIN);
    OK(fi_cancel(&a.ep->fid, CONTEXT(4)));
    failure(&a, 4, FI_ECANCELED);

    /* The first receive from any source gets this, and a peek must not. */
    OK(RETRIED(fi_tinject(a.ep, "s", 1, insert(&a, a.name), 1)));
    OK(fi_trecvmsg(a.ep, &(struct fi_msg_tagged){.addr = FI_ADDR_UNSPEC, .tag = 1, .context = CONTEXT(5)}, FI_PEEK | FI_CLAIM));
    for (int i = 0; i < 2; i++) {
        ssize_t status = fi_cq_sread(a.cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, 10000);
        if (status != 1) EQUAL(status, -FI_EAVAIL), failure(&a, 5, FI_ENOMSG);
    }
    EQUAL(got[1], 's');

    OK(kill(child, SIGCONT));
    for (int i = 0; i < 6; i++) success(&a, 0);
    OK(strcmp(got, "xsyz"));
    int status;
    while (!waitpid(child, &status, WNOHANG)) progress();
    OK(status);
}

static void inject_numbers(side_t *side, int count) {
    for (int message[256] = {0}; message[0] < count; message[0]++) OK(RETRIED(fi_tinject(side->ep, message, sizeof message, 0, 1)));
}

/* Returns how many were accepted before the peer had taken none for a while. */
static int inject_until_refused(side_t *side, size_t length) {
    int message[256] = {0};
    for (int refusals = 0; refusals < 100 && message[0] < 50000;) {
        ssize_t status = fi_tinject(side->ep, message, length, 0, 1);
        if (status == -FI_EAGAIN) refusals++, usleep(1000);
        else OK(status), refusals = 0, message[0]++;
    }
    return message[0];
}

static _Atomic int *shared_number(void) {
    void *page = mmap(NULL, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(page != MAP_FAILED);
    return page;
}

static void greet(side_t *side) {
    OK(fi_trecv(side->ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 2, 0, NULL) || RETRIED(fi_tinject(side->ep, NULL, 0, 0, 2)));
    success(side, 0);
}

static void receive_numbers(int count) {
    for (int i = 0, message[256]; i < count; i++) {
        OK(fi_trecv(a.ep, message, sizeof message, NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
        EQUAL(fi_cq_sread(a.cq, &(struct fi_cq_tagged_entry){0}, 1, NULL, 20000), 1);
        EQUAL(message[0], i);
    }
}

static void expect_exit(pid_t child, int code) {
    int status;
    EQUAL(waitpid(child, &status, 0), child);
    EQUAL(status, code << 8);
}

/* The parent makes no call until the child has ended. */
CASE(peers_that_wait_for_an_exit_or_a_close_do_not_hold_it_up) {
    for (int variant = 0; variant < 8; variant++) {
        bool closes = variant & 1, is_connected = variant & 2;
        _Atomic int *accepted = shared_number();
        pid_t child = split();
        if (is_connected) greet(child ? &a : &b);
        if (!child) {
            alarm(20);
            *accepted = inject_until_refused(&b, variant & 4 ? 1024 : sizeof(int));
            if (closes) close_side(&b);
            exit(0);
        }
        expect_exit(child, 0);
        CHECK(*accepted > 0 || !is_connected);
        receive_numbers(*accepted);
        expect_nothing(&a);
        close_side(&a);
    }
}

/* Returns in both when the child has injected, and the parent has received none. Under a small
 * `unexpected_limit`, most of the messages then wait in the child for their match. */
static pid_t split_with_backlog(int count) {
    _Atomic int *is_done = shared_number();
    pid_t child = split();
    if (!child) inject_numbers(&b, count), *is_done = true;
    while (!*is_done) progress();
    return child;
}

CASE(exits_are_not_needed_for_injections_to_leave) {
    pid_t child = split_with_backlog(3000);
    while (!child) pause();
    receive_numbers(3000);
    OK(kill(child, SIGKILL));
    EQUAL(waitpid(child, NULL, 0), child);
}

/* The child ends while the parent is busy. */
static void end_with_backlog(int count, bool closes, int seconds) {
    pid_t child = split_with_backlog(count);
    if (!child) {
        if (closes) close_side(&b);
        exit(0);
    }
    sleep(seconds);
    receive_numbers(count);
    expect_exit(child, 0);
    close_side(&a);
}

CASE(exits_deliver_injections) { end_with_backlog(1, false, 0), end_with_backlog(3000, false, 3); }
CASE(long_waits_of_a_close_lose_nothing) { end_with_backlog(3000, true, 33); }

/* The write cannot be confirmed, since its target waits for the writer's end. */
CASE(long_waits_for_a_target_end_and_its_write_arrives) {
    static uint64_t target;
    uint64_t key, five = 5;
    pid_t child = split();
    if (!child) {
        OK(fi_trecv(b.ep, &key, sizeof key, NULL, 0, 1, 0, NULL));
        success(&b, 0), usleep(500000);
        OK(RETRIED(fi_inject_write(b.ep, &five, sizeof five, 0, (uintptr_t)&target, key)));
        exit(0);
    }
    struct fid_mr *region = expose(&a, &target, sizeof target, FI_REMOTE_WRITE);
    key = fi_mr_key(region);
    OK(RETRIED(fi_tinject(a.ep, &key, sizeof key, 0, 1)));
    expect_exit(child, 0);
    expect_nothing(&a);
    EQUAL(target, 5);
    OK(fi_close(&region->fid));
}

static void inject_more(void) { inject_numbers(&b, 3000); }

CASE(exits_deliver_the_injections_of_a_later_handler) {
    pid_t child = split();
    if (!child) atexit(inject_more), inject_numbers(&b, 1), exit(0);
    receive_numbers(1), sleep(1), receive_numbers(3000);
    expect_exit(child, 0);
}

/* Neither receives anything. */
CASE(exits_and_closes_do_not_wait_for_each_other) {
    for (int closes = 0; closes < 2; closes++) {
        pid_t pair = fork();
        if (!pair) {
            alarm(60);
            side_t *side = split() ? &a : &b;
            greet(side);
            /* The other may have ended already. */
            for (int i = 0, message[256] = {0}; i < 3000; i++) RETRIED(fi_tinject(side->ep, message, sizeof message, 0, 1));
            if (closes) close_side(side);
            exit(0);
        }
        expect_exit(pair, 0);
    }
}

CASE(exits_that_report_a_failure_wait_for_no_receiver) {
    pid_t child = split_with_backlog(3000);
    if (!child) exit(3);
    expect_exit(child, 3);
}

CASE(exits_wait_for_no_match_that_was_asked_for) {
    pid_t child = split();
    if (!child) {
        OK(fi_tsendmsg(b.ep, &(struct fi_msg_tagged){0}, FI_INJECT | FI_MATCH_COMPLETE));
        close_side(&b), exit(0);
    }
    expect_exit(child, 0);
}

static void exit_now(int number) { exit(number != SIGSEGV); }

/* The provider faults when it copies the message, and so while it has the domain. */
CASE(exits_from_within_a_call_end) {
    pid_t child = split_with_backlog(3000);
    if (!child) {
        signal(SIGSEGV, exit_now);
        fi_tinject(b.ep, (void *)8, 8, 0, 1);
        _exit(1);
    }
    expect_exit(child, 0);
}

CASE(exits_of_a_forked_child_leave_its_parents_injections) {
    pid_t receiver = split();
    while (!receiver) progress();
    inject_numbers(&a, 3000);
    pid_t child = fork();
    if (!child) alarm(20), close_side(&a), exit(0);
    int status;
    EQUAL(waitpid(child, &status, 0), child);
    OK(kill(receiver, SIGKILL) || status);
    EQUAL(waitpid(receiver, NULL, 0), receiver);
}

CASE(peers_a_close_drives_a_target_in_its_own_process) {
    uint64_t target = 0, five = 5;
    open_pair((options_t){0});
    struct fid_mr *region = expose(&b, &target, sizeof target, FI_REMOTE_WRITE);
    OK(fi_inject_write(a.ep, &five, sizeof five, B, (uintptr_t)&target, fi_mr_key(region)));
    close_side(&a);
    EQUAL(target, 5);
    OK(fi_close(&region->fid));
}

CASE(peers_a_look_up_that_lacked_a_descriptor_is_repeated) {
    struct rlimit usual;
    ssize_t status;
    open_pair((options_t){.name_room = FI_NAME_MAX});
    OK(getrlimit(RLIMIT_NOFILE, &usual) || setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, usual.rlim_max}));
    OK(fi_tsend(a.ep, NULL, 0, NULL, B, 0, CONTEXT(1)));
    failure(&a, 1, FI_ENOSPC);
    while ((status = fi_inject_write(a.ep, "?", 1, B, 0, 0)) == -FI_EAGAIN) {}
    EQUAL(status, -FI_ENOSPC);
    OK(setrlimit(RLIMIT_NOFILE, &usual));
    OK(RETRIED(fi_tinject(a.ep, NULL, 0, B, 0)) || fi_trecv(b.ep, NULL, 0, NULL, FI_ADDR_UNSPEC, 0, 0, NULL));
    success(&b, 0);
}
