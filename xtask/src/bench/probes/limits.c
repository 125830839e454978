/* What this machine allows between two processes on two cores, with no library in the way.
 *
 *     limits CPU,CPU SECONDS line|private|mapped|touched|tcp-latency|tcp-stream SIZE
 *
 * It prints the seconds for one message, and the method's name, for each method of that group. In
 * `touched`, the sender rewrites each message and the receiver reads it, and that is counted. In
 * the others nobody touches it, as in ucx_perftest. */
#include "ranks.h"

#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/uio.h>

enum { SLOTS = 8, MAX_CHUNK = 32 << 10, LINES = 64 };

static struct {
    flag_t filled, drained, line[2][LINES], denied;
    pid_t pid[2];
    _Alignas(4096) char ring[SLOTS][MAX_CHUNK];
} *shared;

static char *private_buffer, *mapped_buffer[2];
static size_t size;
static double seconds;
static bool touched;
static int connection;

static bool cross_copy(bool write, size_t offset, size_t length) {
    struct iovec span = {private_buffer + offset, length};
    return (write ? process_vm_writev : process_vm_readv)(shared->pid[!rank], &span, 1, &span, 1, 0) == (ssize_t)length;
}

/* Each method moves `size` bytes from rank 0 to rank 1. */
static void receiver_reads(void) { check(!rank || cross_copy(false, 0, size), "single copy"); }
static void both_copy_half(void) { check(rank ? cross_copy(false, size / 2, size - size / 2) : cross_copy(true, 0, size / 2), "single copy"); }

static void mapped_receiver(void) {
    if (rank) memcpy(mapped_buffer[1], mapped_buffer[0], size);
}

static void mapped_both(void) {
    size_t offset = rank ? size / 2 : 0;
    memcpy(mapped_buffer[1] + offset, mapped_buffer[0] + offset, rank ? size - size / 2 : size / 2);
}

static void pipelined_ring(void) {
    static long chunks;
    size_t step = size / SLOTS < MAX_CHUNK ? (size + SLOTS - 1) / SLOTS : MAX_CHUNK;
    for (size_t offset = 0; offset < size; offset += step) {
        size_t length = size - offset < step ? size - offset : step;
        char *slot = shared->ring[chunks++ % SLOTS];
        if (rank) {
            await(&shared->filled, chunks);
            memcpy(private_buffer + offset, slot, length);
            publish(&shared->drained, chunks);
        } else {
            await(&shared->drained, chunks - SLOTS);
            memcpy(slot, private_buffer + offset, length);
            publish(&shared->filled, chunks);
        }
    }
}

static void (*method)(void);

static void copies(long iterations) {
    for (long i = 0; i < iterations; i++) {
        if (touched && !rank) rewrite(private_buffer, size, i);
        if (touched) barrier();
        method();
        barrier();
        if (touched && rank) read_back(private_buffer, size, i);
        if (touched) barrier();
    }
}

static void cache_lines(long iterations) {
    static long number;
    for (long last = number + iterations; number < last;) {
        number++;
        if (rank) await(&shared->line[0][number % LINES], number);
        publish(&shared->line[rank][number % LINES], number);
        if (!rank) await(&shared->line[1][number % LINES], number);
    }
}

static void send_all(void) { check(send(connection, private_buffer, size, 0) == (ssize_t)size, "send"); }

static void tcp_round_trips(long iterations) {
    for (long i = 0; i < iterations; i++) {
        if (!rank) send_all();
        for (size_t done = 0; done < size;) {
            ssize_t count = recv(connection, private_buffer + done, size - done, MSG_DONTWAIT);
            check(count > 0 || (count < 0 && errno == EAGAIN), "recv");
            done += count > 0 ? (size_t)count : 0;
        }
        if (rank) send_all();
    }
}

static void tcp_stream(long iterations) {
    for (long i = 0; i < iterations; i++) {
        if (rank) check(recv(connection, private_buffer, size, MSG_WAITALL) == (ssize_t)size, "recv");
        else send_all();
    }
}

static void report(const char *name, void (*run)(long), int messages, double time) {
    double each = timed(run, barrier, time) / messages;
    if (!rank) printf("%g %s\n", each, name);
}

static void report_copy(const char *name, void (*copy)(void)) {
    method = copy;
    report(name, copies, 1, seconds / 2);
}

/* Both ends are made before the fork. */
static void connect_on_loopback(int ends[2]) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t length = sizeof address;
    int on = 1, listener = socket(AF_INET, SOCK_STREAM, 0);
    ends[0] = socket(AF_INET, SOCK_STREAM, 0);
    check(!bind(listener, (void *)&address, length) && !listen(listener, 1) && !getsockname(listener, (void *)&address, &length) &&
              !connect(ends[0], (void *)&address, length) && (ends[1] = accept(listener, NULL, NULL)) >= 0,
          "connecting on loopback");
    for (int end = 0; end < 2; end++) setsockopt(ends[end], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

int main(int argc, char **argv) {
    check(argc == 5 && (seconds = atof(argv[2])) > 0 && (size = strtoul(argv[4], NULL, 10)) > 0, "reading the arguments");
    const char *group = argv[3];
    int ends[2] = {-1, -1};
    if (!strncmp(group, "tcp", 3)) connect_on_loopback(ends);
    shared = map(sizeof *shared, MAP_SHARED);
    private_buffer = map(size, MAP_PRIVATE);
    for (int i = 0; i < 2; i++) mapped_buffer[i] = memset(map(size, MAP_SHARED), 1, size);
    start_ranks(2, argv[1]);
    shared->pid[rank] = getpid();
    connection = ends[rank];
    memset(private_buffer, 1, size);
    touched = !strcmp(group, "touched");

    if (!strcmp(group, "line")) {
        report("cache line", cache_lines, 2, seconds);
    } else if (!strcmp(group, "tcp-latency")) {
        report("plain socket", tcp_round_trips, 2, seconds);
    } else if (!strcmp(group, "tcp-stream")) {
        report("plain socket", tcp_stream, 1, seconds);
    } else if (!strcmp(group, "mapped")) {
        report_copy("mapped, receiver copies", mapped_receiver);
        report_copy("mapped, both copy half", mapped_both);
    } else {
        check(touched || !strcmp(group, "private"), "reading the group");
        barrier();
        if (!cross_copy(false, 0, 1)) publish(&shared->denied, 1);
        barrier();
        if (!peek(&shared->denied)) {
            report_copy("receiver reads", receiver_reads);
            report_copy("both copy half", both_copy_half);
        }
        report_copy("pipelined ring", pipelined_ring);
    }
    end_ranks();
    return 0;
}
