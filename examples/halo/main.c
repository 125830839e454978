/* Diffusion in a periodic cube, on MPI ranks that each have 26 neighbours.
 *
 *     mpirun -np 8 ./halo mpi|memlane [host|cuda|rocm [SIDE [STEPS]]]
 *
 * The result has the same bits whatever exchanges the halos, and on any number of ranks. With device
 * memory, `mpi` needs a GPU-aware MPI. */
#include <inttypes.h>
#include <memlane_mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "grid.h"
#include "stream.h"

static grid_t grid;
static MPI_Comm cube;
/* For each direction: the rank that lies in it, and the one that lies opposite. */
static memlane_halo_segment_t sends[DIRECTIONS], receives[DIRECTIONS];
/* With device memory, the kernels reach the halo buffers through these. */
static double *pinned_out, *pinned_in;

void die(const char *what, const char *why) {
    fprintf(stderr, "halo: %s: %s\n", what, why);
    MPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);
}
#define OK(call) ((call) == MEMLANE_OK ? (void)0 : die(#call, memlane_last_error()))

static void find_segments(const double *buffer) {
    for (int direction = 0; direction < DIRECTIONS; direction++) {
        grid.arrived[direction] = buffer;
        buffer += grid.counts[direction];
    }
}

static void launch_pack(void *send) {
    if (!stream) grid.packed = send;
    stream_launch(pack, &grid);
    if (stream) stream_copy(send, pinned_out, grid.total * sizeof(double));
}

static void launch_finish(const void *received) {
    if (stream) stream_copy(pinned_in, received, grid.total * sizeof(double));
    else find_segments(received);
    stream_launch(finish_step, &grid);
}

/* Each step blocks the host twice: until the stream has packed, and until the messages have come. */
static uint64_t solve_with_mpi(int steps) {
    double *send = allocate_device(grid.total * sizeof(double)), *received = allocate_device(grid.total * sizeof(double));
    MPI_Request requests[2 * DIRECTIONS];
    for (int step = 0; step < steps; step++) {
        launch_pack(send);
        stream_synchronize();
        size_t offset = 0;
        for (int direction = 0; direction < DIRECTIONS; offset += grid.counts[direction++]) {
            int count = (int)grid.counts[direction], from = (int)receives[direction].rank, to = (int)sends[direction].rank;
            MPI_Irecv(received + offset, count, MPI_DOUBLE, from, direction, cube, &requests[2 * direction]);
            MPI_Isend(send + offset, count, MPI_DOUBLE, to, direction, cube, &requests[2 * direction + 1]);
        }
        stream_launch(update_interior, &grid);
        MPI_Waitall(2 * DIRECTIONS, requests, MPI_STATUSES_IGNORE);
        launch_finish(received);
    }
    stream_synchronize();
    free_device(send);
    free_device(received);

    uint64_t sum = checksum(&grid);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_UINT64_T, MPI_SUM, cube);
    MPI_Allreduce(MPI_IN_PLACE, &grid.change, 1, MPI_DOUBLE, MPI_MAX, cube);
    return sum;
}

static void print_route(const memlane_halo_route_t *route, void *unused) {
    (void)unused;
    printf("route to rank %" PRId64 ": %s by %s\n", route->rank, route->method, route->lanes);
}

static void print_blocking(const char *reason, void *unused) {
    (void)unused;
    printf("the host waits in each step: %s\n", reason);
}

/* With MEMLANE_HALO_STREAMS=yes and device memory, the host runs through all steps without waiting. */
static uint64_t solve_with_memlane(int steps, const char *kind, int rank) {
    memlane_context_t *context;
    memlane_group_t *group;
    memlane_halo_t *halo;
    memlane_alloc_params_t memory = {.size = sizeof memory, .kind = kind};
    memlane_halo_params_t params = {.size = sizeof params, .item_size = sizeof(double), .memory = &memory};
    OK(memlane_context_create(NULL, &context));
    OK(memlane_mpi_group_create(context, cube, NULL, &group));
    OK(memlane_halo_create(group, sends, DIRECTIONS, receives, DIRECTIONS, &params, &halo));

    for (int step = 0; step < steps; step++) {
        void *send;
        const void *received;
        OK(memlane_halo_send_buffer(halo, sizeof(double), &send));
        launch_pack(send);
        OK(memlane_halo_start(halo, sizeof(double), stream));
        stream_launch(update_interior, &grid);
        OK(memlane_halo_wait(halo, stream));
        OK(memlane_halo_receive_buffer(halo, &received));
        launch_finish(received);
    }
    stream_synchronize();
    OK(memlane_halo_check(halo));
    if (rank == 0) OK(memlane_halo_routes(halo, print_route, print_blocking, NULL));

    uint64_t sum = checksum(&grid);
    OK(memlane_group_allreduce(group, &sum, 1, MEMLANE_TYPE_UINT64, MEMLANE_REDUCE_SUM));
    OK(memlane_group_allreduce(group, &grid.change, 1, MEMLANE_TYPE_DOUBLE, MEMLANE_REDUCE_MAX));
    OK(memlane_halo_destroy(halo));
    OK(memlane_group_destroy(group));
    OK(memlane_context_destroy(context));
    return sum;
}

/* Divides the cube among the ranks, and returns this one's number. */
static int divide(int side) {
    int size, rank, ranks[3] = {0, 0, 0}, periodic[3] = {1, 1, 1}, place[3];
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Dims_create(size, 3, ranks);
    MPI_Cart_create(MPI_COMM_WORLD, 3, ranks, periodic, 1, &cube);
    MPI_Comm_rank(cube, &rank);
    MPI_Cart_coords(cube, rank, 3, place);
    grid_init(&grid, side, ranks, place);
    for (int direction = 0; direction < DIRECTIONS; direction++) {
        int ahead[3], behind[3], to, from;
        for (int axis = 0; axis < 3; axis++) {
            ahead[axis] = place[axis] + component(direction, axis);
            behind[axis] = place[axis] - component(direction, axis);
        }
        MPI_Cart_rank(cube, ahead, &to);
        MPI_Cart_rank(cube, behind, &from);
        sends[direction] = (memlane_halo_segment_t){to, grid.counts[direction]};
        receives[direction] = (memlane_halo_segment_t){from, grid.counts[direction]};
    }
    return rank;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    const char *exchange = argc > 1 ? argv[1] : "", *kind = argc > 2 ? argv[2] : "host";
    int side = argc > 3 ? atoi(argv[3]) : 48, steps = argc > 4 ? atoi(argv[4]) : 100, local_rank;
    bool by_mpi = strcmp(exchange, "mpi") == 0;
    if ((!by_mpi && strcmp(exchange, "memlane") != 0) || argc > 5 || side < 1 || side > 2048 || steps < 1)
        die("usage", "halo mpi|memlane [host|cuda|rocm [SIDE [STEPS]]], with a side of 1 to 2048");

    MPI_Comm node;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Comm_rank(node, &local_rank);
    stream_open(kind, local_rank);
    int rank = divide(side);
    if (stream) {
        grid.packed = pinned_out = allocate_pinned(grid.total * sizeof(double));
        find_segments(pinned_in = allocate_pinned(grid.total * sizeof(double)));
    }

    uint64_t sum = by_mpi ? solve_with_mpi(steps) : solve_with_memlane(steps, kind, rank);
    if (rank == 0) printf("result: checksum %016" PRIx64 ", last change %.17g\n", sum, grid.change);
    return MPI_Finalize();
}
