/*
 * Forms a Memlane group from an MPI communicator. All of it is in this header, so it works with any
 * MPI, and Memlane itself links none.
 */
#ifndef MEMLANE_MPI_H
#define MEMLANE_MPI_H

#include <mpi.h>

#include "memlane.h"

/* A memlane_allgather_t whose argument points to a communicator. */
static inline int memlane_mpi_allgather(const void *mine, void *all, size_t length, void *comm) {
    return MPI_Allgather(mine, (int)length, MPI_BYTE, all, (int)length, MPI_BYTE, *(MPI_Comm *)comm);
}

/* Collective over `comm`, whose ranks the group takes. MPI is used only during this call. */
static inline memlane_status_t memlane_mpi_group_create(memlane_context_t *context, MPI_Comm comm,
                                                        const memlane_group_params_t *params,
                                                        memlane_group_t **group) {
    /* Where there is no such group of ranks, these stay as they are, and Memlane refuses them. */
    int rank = -1, size = 0, is_inter = 1;
    if (comm != MPI_COMM_NULL && MPI_Comm_test_inter(comm, &is_inter) == MPI_SUCCESS && !is_inter) {
        MPI_Comm_rank(comm, &rank);
        MPI_Comm_size(comm, &size);
    }
    return memlane_group_create(context, rank, size, memlane_mpi_allgather, &comm, params, group);
}

#endif
