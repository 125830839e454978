/* A forked child may destroy what it has inherited, and use the context. */
#include <sys/wait.h>
#include <unistd.h>

#include "suite.h"

static int alone(const void *mine, void *all, size_t length, void *unused) {
    (void)unused;
    memcpy(all, mine, length);
    return 0;
}

void test_forks(void) {
    memlane_worker_params_t params = {.size = sizeof params, .flags = MEMLANE_WORKER_PROGRESS_THREAD};
    memlane_halo_segment_t itself = {0, 1};
    memlane_worker_t *threaded, *own;
    memlane_listener_t listener;
    memlane_group_t *group;
    memlane_halo_t *halo;
    memlane_request_t request;
    block_t bytes = block(SMALL, 1);
    int status;
    OK(memlane_worker_create(context, &params, &threaded));
    OK(memlane_listen(threaded, "127.0.0.1", 0, NULL, &listener));
    OK(memlane_group_create(context, 0, 1, alone, NULL, NULL, &group));
    OK(memlane_halo_create(group, &itself, 1, &itself, 1, NULL, &halo));

    pid_t child = fork();
    if (child == 0) {
        alarm(60);
        FAILS(memlane_send(worker, peer, 1, "", 0, NULL, &request), INVALID_ARGUMENT, "forked");
        FAILS(memlane_worker_progress(threaded), INVALID_ARGUMENT, "forked");
        FAILS(memlane_listener_close(threaded, listener), INVALID_ARGUMENT, "forked");
        FAILS(memlane_allocation_write(bytes.allocation, 0, "", 1), INVALID_ARGUMENT, "forked");
        FAILS(memlane_group_barrier(group), INVALID_ARGUMENT, "forked");
        FAILS(memlane_halo_check(halo), INVALID_ARGUMENT, "forked");
        OK(memlane_halo_destroy(halo));
        OK(memlane_group_destroy(group));
        discard(bytes);
        OK(memlane_worker_destroy(threaded));
        FAILS(memlane_worker_destroy(threaded), INVALID_ARGUMENT, "not valid");
        OK(memlane_worker_destroy(worker));
        if (strcmp(kind, "host") == 0) {
            OK(memlane_worker_create(context, &params, &own));
            CHECK(memlane_worker_progress(own) >= 0);
            OK(memlane_worker_destroy(own));
        }
        OK(memlane_context_destroy(context));
        /* A leak checker would count what the child has left to its parent. */
        execl("/bin/true", "true", (char *)NULL);
        _exit(1);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);

    CHECK(holds(bytes, 0, SMALL, 1));
    OK(memlane_group_barrier(group));
    OK(memlane_halo_destroy(halo));
    OK(memlane_group_destroy(group));
    OK(memlane_listener_close(threaded, listener));
    OK(memlane_worker_destroy(threaded));
    discard(bytes);
}
