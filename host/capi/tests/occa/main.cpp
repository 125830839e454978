// `occa MODE MEMORY`, on two ranks, runs the code of docs/nekrs.md between test doubles of OCCA and
// of what it uses of nekRS. The GPU stream is that of examples/halo.
#include <memlane_mpi.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <memlane_occa.hpp>

extern "C" {
#define _Noreturn
#include "stream.h"

void die(const char *what, const char *why) {
    std::fprintf(stderr, "%s: %s\n", what, why);
    MPI_Abort(MPI_COMM_WORLD, 1);
    std::exit(1);
}
}
#define CHECK(condition) ((condition) ? (void)0 : die(#condition, "it does not hold"))

using dlong = int;
enum oogs_mode { OOGS_HOSTMPI, OOGS_MEMLANE };
static const unsigned recv = 0, send = 1;
struct pw_comm_data {
    uint n, *p, *size;
};
struct pw_data {
    pw_comm_data comm[2];
};
struct gs_data {
    struct {
        void *data;
    } r;
};
struct ogs_t {
    occa::device device;
    void *haloGshSym;
    dlong NhaloGather, NhaloGatherGlobal;
    occa::memory o_haloGatherOffsets, o_haloGatherIds;
};
struct oogs_t {
    ogs_t *ogs;
    MPI_Comm comm;
    int rank;
    oogs_mode mode;
    occa::memory o_scatterOffsets, o_scatterIds, o_bufRecv;
};

static size_t typeBytes(const char *) { return sizeof(double); }

using memory = occa::memory;
static void packBuf(oogs_t *, dlong items, int k, dlong, memory &, memory &, memory &, memory &, const char *type,
                    const char *, memory &field, memory &buffer) {
    size_t bytes = items * k * typeBytes(type);
    CHECK(buffer.bytes >= static_cast<occa::dim_t>(bytes));
    stream_copy(buffer.address, field.address, bytes);
}

#include "oogsMemlane.hpp"

int main(int argc, char **argv) {
    const uint ITEMS[2] = {30, 50}, ROUNDS = 30, ROOM = 50 * 3;
    int rank, wraps = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    stream_open(argv[2], rank);
    uint other = !rank, counts[2] = {ITEMS[other], ITEMS[rank]};
    pw_data pairs = {{{1, &other, &counts[recv]}, {1, &other, &counts[send]}}};
    gs_data halo = {{&pairs}};
    ogs_t ogs = {{"OpenCL", {rank}, {stream}, &wraps}, &halo, static_cast<dlong>(counts[send]), 80, {}, {}};
    oogs_t gs = {&ogs, MPI_COMM_WORLD, rank, OOGS_MEMLANE, {}, {}, {}};
    using modes = std::list<oogs_mode>;
    auto offered = [&](const char *wish) {
        modes list = {OOGS_HOSTMPI};
        setenv("OOGS_MEMLANE", wish, 1);
        memlaneDestroy(&gs);
        memlaneOffer(&gs, 8, list);
        CHECK(memlanePlans.size() == (list.back() == OOGS_MEMLANE));
        return list;
    };
    CHECK(offered("force") == modes{OOGS_HOSTMPI});
    ogs.device.name = argv[1];
    counts[recv] += rank;
    CHECK(offered("force") == modes{OOGS_HOSTMPI});
    counts[recv] -= rank;
    CHECK(offered("off") == modes{OOGS_HOSTMPI});
    CHECK(offered("auto") == modes({OOGS_HOSTMPI, OOGS_MEMLANE}));
    CHECK(offered("force") == modes{OOGS_MEMLANE});

    auto *fields = static_cast<double *>(allocate_pinned(2 * ROUNDS * ROOM * sizeof(double)));
    double *results = fields + ROUNDS * ROOM;
    for (uint i = 0; i < ROUNDS * ROOM; i++) fields[i] = 2 * i + rank;
    auto vectors = [](uint round) { return round % 5 == 4 ? 3 : 1; };
    for (uint round = 0; round < ROUNDS; round++) {
        memory field;
        field.address = reinterpret_cast<char *>(fields + round * ROOM);
        memlaneStart(&gs, field, vectors(round), 0, "double", "add");
        memory received = memlaneReceived(&gs);
        size_t bytes = counts[recv] * vectors(round) * sizeof(double);
        CHECK(received.bytes >= static_cast<occa::dim_t>(bytes));
        stream_copy(results + round * ROOM, received.address, bytes);
    }
    stream_synchronize();
    memlanePlans.at(&gs)->check();
    for (uint round = 0; round < ROUNDS; round++)
        for (uint i = round * ROOM; i < round * ROOM + counts[recv] * vectors(round); i++) CHECK(results[i] == 2 * i + other);
    // Two addresses of each buffer, before and after it grew.
    CHECK(wraps <= 8);
    memlaneDestroy(&gs);
    if (rank == 0) std::puts("passed");
    return MPI_Finalize();
}
