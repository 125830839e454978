/* `halo SECONDS WORKLOAD BYTES`, on two MPI ranks: a halo round or an allreduce, by MPI or by Memlane.
 * Rank 0 prints the seconds per round. Both ways do the same work on the data. */
#include <memlane_mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int rank;
static size_t bytes;
static memlane_group_t *group;
static memlane_halo_t *halo;
static unsigned char *outgoing, *incoming;
static MPI_Request requests[2];
static double *values;

static void check(bool ok, const char *what) {
    if (!ok) {
        fprintf(stderr, "%s failed %s\n", what, memlane_last_error());
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}
#define OK(call) check((call) == MEMLANE_OK, #call)

static void fill(void *buffer, long round) { memset(buffer, (int)(2 * round + rank), bytes); }

static void read_back(const unsigned char *buffer, long round) {
    unsigned char difference = 0, expected = (unsigned char)(2 * round + !rank);
    for (size_t at = 0; at < bytes; at += 64) difference |= buffer[at] ^ expected;
    check(difference == 0, "checking a payload");
}

/* The requests are persistent, and the receive is posted before the packing, so that no message is
 * unexpected. */
static void halo_mpi(long round) {
    MPI_Start(&requests[0]);
    fill(outgoing, round);
    MPI_Start(&requests[1]);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    read_back(incoming, round);
}

static void halo_memlane(long round) {
    void *send;
    const void *received;
    OK(memlane_halo_send_buffer(halo, 1, &send));
    fill(send, round);
    OK(memlane_halo_start(halo, 1, NULL));
    OK(memlane_halo_wait(halo, NULL));
    OK(memlane_halo_received(halo, 0, &received));
    read_back(received, round);
}

static void set_values(long round) {
    for (size_t i = 0; i < bytes / 8; i++) values[i] = (double)(round + rank);
}

static void check_sums(long round) {
    for (size_t i = 0; i < bytes / 8; i += 8) check(values[i] == (double)(2 * round + 1), "checking a sum");
}

static void allreduce_mpi(long round) {
    set_values(round);
    MPI_Allreduce(MPI_IN_PLACE, values, (int)(bytes / 8), MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    check_sums(round);
}

static void allreduce_memlane(long round) {
    set_values(round);
    OK(memlane_group_allreduce(group, values, bytes / 8, MEMLANE_TYPE_DOUBLE, MEMLANE_REDUCE_SUM));
    check_sums(round);
}

/* The seconds that one of `count` rounds takes, on rank 0's clock. */
static double batch(void (*run)(long), long count) {
    static long round;
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (long i = 0; i < count; i++) run(round++);
    double each = (MPI_Wtime() - start) / (double)count;
    MPI_Bcast(&each, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    return each;
}

/* Growing batches warm up and size the timed one. One may be a cold start, so the fastest counts. */
static double timed(void (*run)(long), double seconds) {
    double fastest = 1e9;
    for (long count = 2; count <= 8 || fastest * (double)count < seconds / 10; count *= 2) {
        double each = batch(run, count);
        fastest = each < fastest ? each : fastest;
    }
    return batch(run, (long)(seconds / fastest) + 1);
}

static void *buffer(void) {
    void *memory = NULL;
    check(posix_memalign(&memory, 4096, bytes) == 0, "allocating");
    return memset(memory, 0, bytes);
}

static const struct {
    const char *name;
    void (*run)(long);
    uint64_t halo_flags;
} WORKLOADS[] = {
    {"halo-mpi", halo_mpi, 0},
    {"halo-memlane", halo_memlane, MEMLANE_HALO_IN_PLACE},
    {"halo-memlane-copy", halo_memlane, 0},
    {"allreduce-mpi", allreduce_mpi, 0},
    {"allreduce-memlane", allreduce_memlane, 0},
};

int main(int argc, char **argv) {
    int size;
    size_t chosen = 0, count = sizeof WORKLOADS / sizeof *WORKLOADS;
    memlane_context_t *context = NULL;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    while (argc == 4 && chosen < count && strcmp(argv[2], WORKLOADS[chosen].name) != 0) chosen++;
    check(size == 2 && argc == 4 && chosen < count, "reading `mpirun -np 2 halo SECONDS WORKLOAD BYTES`");
    bytes = strtoul(argv[3], NULL, 10);
    check(bytes >= 8 && bytes <= 1 << 30, "reading the size");
    void (*run)(long) = WORKLOADS[chosen].run;

    outgoing = buffer(), incoming = buffer(), values = buffer();
    MPI_Recv_init(incoming, (int)bytes, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, &requests[0]);
    MPI_Send_init(outgoing, (int)bytes, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, &requests[1]);
    if (run == halo_memlane || run == allreduce_memlane) {
        OK(memlane_context_create(NULL, &context));
        OK(memlane_mpi_group_create(context, MPI_COMM_WORLD, NULL, &group));
    }
    if (run == halo_memlane) {
        memlane_halo_segment_t other = {.rank = !rank, .count = bytes};
        memlane_halo_params_t params = {.size = sizeof params, .flags = WORKLOADS[chosen].halo_flags, .item_size = 1};
        OK(memlane_halo_create(group, &other, 1, &other, 1, &params, &halo));
    }

    double each = timed(run, atof(argv[1]));
    if (rank == 0) printf("%.4e seconds per round\n", each);

    if (halo) OK(memlane_halo_destroy(halo));
    if (group) OK(memlane_group_destroy(group));
    if (context) OK(memlane_context_destroy(context));
    MPI_Request_free(&requests[0]);
    MPI_Request_free(&requests[1]);
    return MPI_Finalize();
}
