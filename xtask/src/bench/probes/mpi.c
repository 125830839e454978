/* An ordinary MPI program for two ranks, to be run over each of an MPI's transports.
 *
 *     mpi SECONDS WORKLOAD BYTES
 *
 * latency   half a round trip
 * stream    one message of a window of 64 that is answered once, as in osu_bw
 * reversed  one of 4,096 messages, which come in the reverse order of their receives
 * exchange  one round in which both ranks pack a message, swap it and unpack it
 *
 * Rank 0 prints the seconds that this takes. */
#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WINDOW = 64, POSTED = 4096, TAG = 7, PAGE = 4096 };

static int rank, size;
static char *outgoing, *incoming, *field, *ghosts;

static void check(bool ok, const char *what) {
    if (!ok) {
        fprintf(stderr, "%s failed\n", what);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static char *buffer(void) {
    char *memory = aligned_alloc(PAGE, ((size_t)size / PAGE + 1) * PAGE);
    check(memory, "allocating");
    return memset(memory, 1, size);
}

static void latency(long iterations) {
    for (long i = 0; i < iterations; i++) {
        if (rank) MPI_Recv(incoming, size, MPI_BYTE, 0, TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Send(outgoing, size, MPI_BYTE, !rank, TAG, MPI_COMM_WORLD);
        if (!rank) MPI_Recv(incoming, size, MPI_BYTE, 1, TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
}

static void stream(long iterations) {
    MPI_Request requests[WINDOW];
    MPI_Status statuses[WINDOW];
    for (long i = 0; i < iterations; i++) {
        for (int j = 0; j < WINDOW; j++) {
            if (rank) MPI_Irecv(incoming, size, MPI_BYTE, 0, TAG, MPI_COMM_WORLD, &requests[j]);
            else MPI_Isend(outgoing, size, MPI_BYTE, 1, TAG, MPI_COMM_WORLD, &requests[j]);
        }
        MPI_Waitall(WINDOW, requests, statuses);
        if (rank) MPI_Send(NULL, 0, MPI_BYTE, 0, TAG, MPI_COMM_WORLD);
        else MPI_Recv(NULL, 0, MPI_BYTE, 1, TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
}

static void reversed(long iterations) {
    static MPI_Request requests[POSTED];
    static MPI_Status statuses[POSTED];
    for (long i = 0; i < iterations; i++) {
        for (int j = 0; rank && j < POSTED; j++) MPI_Irecv(incoming, size, MPI_BYTE, 0, j, MPI_COMM_WORLD, &requests[j]);
        MPI_Barrier(MPI_COMM_WORLD);
        for (int j = POSTED; !rank && j--;) MPI_Isend(outgoing, size, MPI_BYTE, 1, j, MPI_COMM_WORLD, &requests[j]);
        MPI_Waitall(POSTED, requests, statuses);
    }
    MPI_Barrier(MPI_COMM_WORLD);
}

static void exchange(long iterations) {
    MPI_Request requests[2];
    MPI_Status statuses[2];
    for (long i = 0; i < iterations; i++) {
        field[0] = field[size - 1] = (char)i;
        MPI_Irecv(incoming, size, MPI_BYTE, !rank, TAG, MPI_COMM_WORLD, &requests[0]);
        memcpy(outgoing, field, size);
        MPI_Isend(outgoing, size, MPI_BYTE, !rank, TAG, MPI_COMM_WORLD, &requests[1]);
        MPI_Waitall(2, requests, statuses);
        memcpy(ghosts, incoming, size);
        check(ghosts[0] == (char)i && ghosts[size - 1] == (char)i, "checking a payload");
    }
}

/* The seconds that a batch takes on rank 0, known to both. */
static double batch(void (*run)(long iterations), long iterations) {
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    run(iterations);
    double spent = MPI_Wtime() - start;
    MPI_Bcast(&spent, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    return spent;
}

/* The seconds that one iteration takes. Growing batches warm up and size the timed one. One slow
 * batch may be a cold start or a stall, so the fastest one counts. */
static double timed(void (*run)(long iterations), double seconds) {
    double fastest = 1e9;
    long count = 1;
    do {
        count *= 2;
        double each = batch(run, count) / count;
        fastest = each < fastest ? each : fastest;
    } while (count < 8 || fastest * count < seconds / 10);
    count = (long)(seconds / fastest) + 1;
    return batch(run, count) / count;
}

int main(int argc, char **argv) {
    int ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    check(ranks == 2 && argc == 4 && (size = atoi(argv[3])) > 0, "reading the arguments");
    outgoing = buffer(), incoming = buffer(), field = buffer(), ghosts = buffer();
    double seconds = atof(argv[1]), each = 0;
    if (!strcmp(argv[2], "latency")) each = timed(latency, seconds) / 2;
    else if (!strcmp(argv[2], "stream")) each = timed(stream, seconds) / WINDOW;
    else if (!strcmp(argv[2], "reversed")) each = timed(reversed, seconds) / POSTED;
    else if (!strcmp(argv[2], "exchange")) each = timed(exchange, seconds);
    else check(false, "reading the workload");
    if (rank == 0) printf("%g\n", each);
    return MPI_Finalize();
}
