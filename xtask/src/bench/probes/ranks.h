/* What the probes share: pinned processes that end together, and a loop that runs for a given time. */
#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

typedef struct {
    _Alignas(128) atomic_long value;
} flag_t;

static int rank;
static struct {
    flag_t step[2], batch;
} *pair;

static inline void check(bool ok, const char *what) {
    if (!ok) {
        fprintf(stderr, "%s failed\n", what);
        _exit(1);
    }
}

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static inline void *map(size_t size, int sharing) {
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
    check(memory != MAP_FAILED, "mmap");
    return memory;
}

static inline void publish(flag_t *flag, long value) { atomic_store_explicit(&flag->value, value, memory_order_release); }
static inline long peek(flag_t *flag) { return atomic_load_explicit(&flag->value, memory_order_acquire); }

static inline void await(flag_t *flag, long value) {
    while (peek(flag) < value) {}
}

/* Between ranks 0 and 1. */
static inline void barrier(void) {
    static long step;
    publish(&pair->step[rank], ++step);
    await(&pair->step[!rank], step);
}

/* Forks until there are `count` ranks, which take the two CPUs of "A,B" in turn. */
static inline void start_ranks(int count, const char *cpus) {
    int cpu[2];
    cpu_set_t set;
    pid_t first = getpid();
    check(sscanf(cpus, "%d,%d", &cpu[0], &cpu[1]) == 2, "reading the CPUs");
    pair = map(sizeof *pair, MAP_SHARED);
    for (int next = 1; next < count && rank == 0; next++) {
        pid_t child = fork();
        check(child >= 0, "fork");
        if (child == 0) rank = next;
    }
    check(rank == 0 || (prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && getppid() == first), "following the first rank");
    /* Under Yama, single copy needs this; without Yama it fails harmlessly. */
    prctl(PR_SET_PTRACER, first);
    CPU_ZERO(&set);
    CPU_SET(cpu[rank % 2], &set);
    check(sched_setaffinity(0, sizeof set, &set) == 0, "pinning");
}

static inline void end_ranks(void) {
    for (int status; rank == 0 && wait(&status) > 0;) check(status == 0, "another rank");
}

/* The seconds that one iteration of `run` takes. Growing batches warm up and size the timed one.
 * `line_up` is a barrier between the ranks that take part. */
static inline double timed(void (*run)(long iterations), void (*line_up)(void), double seconds) {
    bool is_last = false;
    double fastest = 1e9;
    for (long count = 2;;) {
        line_up();
        double start = now();
        run(count);
        line_up();
        double spent = now() - start;
        if (is_last) return spent / count;
        /* One slow batch may be a cold start or a stall, so the fastest one counts. */
        fastest = spent / count < fastest ? spent / count : fastest;
        bool is_known = count >= 8 && fastest * count >= seconds / 20;
        if (rank == 0) publish(&pair->batch, is_known ? -(long)(seconds / fastest + 1) : count * 2);
        line_up();
        count = labs(peek(&pair->batch));
        is_last = peek(&pair->batch) < 0;
    }
}

/* What an application does to a message: writes all of it, and reads every cache line of it. */
static inline void rewrite(char *buffer, size_t size, long number) { memset(buffer, (int)number, size); }

static inline void read_back(const char *buffer, size_t size, long number) {
    char difference = 0;
    for (size_t at = 0; at < size; at += 64) difference |= buffer[at] ^ (char)number;
    check(difference == 0, "checking a payload");
}
