/* An MPI program of two ranks. With `deadlock`, each first receives from the other. Otherwise they swap
 * messages, from the GPU where there is one. */
#include <mpi.h>

#include "../../../ofi/tests/c/device.h"

int main(int argc, char **argv) {
    int rank, length = 3 << 20;
    bool has_gpu = dlopen("libcuda.so.1", RTLD_NOW);
    if (has_gpu) open_device(0);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    char *(*make)(size_t, int) = has_gpu ? device_pattern : pattern;
    char *out = make(length, rank), *in = make(length, 30);
    if (argc > 1) MPI_Recv(in, 4000, MPI_BYTE, !rank, 7, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Sendrecv(out, length, MPI_BYTE, !rank, 0, in, length, MPI_BYTE, !rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    CHECK(has_gpu ? device_has_pattern(in, length, !rank) : has_pattern(in, length, !rank));
    printf("rank %d has its message in %s memory\n", rank, has_gpu ? "device" : "host");
    return MPI_Finalize();
}
