/* Two MPI ranks, each on its own GPU, swap device buffers and check every byte. */

#include <cuda.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "line %d: %s\n", __LINE__, #condition);                                \
            MPI_Abort(MPI_COMM_WORLD, 1);                                                          \
        }                                                                                          \
    } while (0)
#define CU(call) CHECK((call) == CUDA_SUCCESS)

static unsigned char expected(int rank, int round, size_t index) {
    return (unsigned char)(index % 251 + 7 * round + 100 * rank);
}

/* Each round allocates anew, so a buffer has the address that the last one had. */
static void swap(int rank, int round, size_t size) {
    unsigned char *host = malloc(size);
    CUdeviceptr out, in;
    CU(cuMemAlloc(&out, size));
    CU(cuMemAlloc(&in, size));
    for (size_t i = 0; i < size; i++)
        host[i] = expected(rank, round, i);
    CU(cuMemcpyHtoD(out, host, size));
    CU(cuStreamSynchronize(0));
    MPI_Sendrecv((void *)out, (int)size, MPI_BYTE, 1 - rank, 0, (void *)in, (int)size, MPI_BYTE,
                 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    CU(cuMemcpyDtoH(host, in, size));
    for (size_t i = 0; i < size; i++)
        CHECK(host[i] == expected(1 - rank, round, i));
    CU(cuMemFree(in));
    CU(cuMemFree(out));
    free(host);
}

/* The arguments are the sizes to swap. */
int main(int argc, char **argv) {
    int rank = atoi(getenv("OMPI_COMM_WORLD_RANK"));
    CUdevice device;
    CUcontext context;
    CU(cuInit(0));
    CU(cuDeviceGet(&device, rank));
    CU(cuDevicePrimaryCtxRetain(&context, device));
    CU(cuCtxSetCurrent(context));
    MPI_Init(&argc, &argv);
    for (int round = 1; round < argc; round++)
        swap(rank, round, strtoul(argv[round], NULL, 10));
    return MPI_Finalize();
}
