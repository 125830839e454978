/* `hello` waits for a client and prints its port. `hello PORT` sends it a greeting.
 *
 *     cc hello.c -o hello $(pkg-config --cflags --libs memlane)
 */
#include <memlane.h>
#include <stdio.h>
#include <stdlib.h>

enum { TAG = 7 };

static void check(memlane_status_t status) {
    if (status < 0) {
        fprintf(stderr, "hello: %s\n", memlane_last_error());
        exit(1);
    }
}

int main(int argc, char **argv) {
    memlane_context_t *context;
    memlane_worker_t *worker;
    memlane_request_t request;
    check(memlane_context_create(NULL, &context));
    check(memlane_worker_create(context, NULL, &worker));

    if (argc > 1) {
        /* A pointer to GPU memory would do as well. */
        static const char text[] = "Hello from C";
        memlane_endpoint_t server;
        check(memlane_connect_to(worker, "127.0.0.1", (uint16_t)atoi(argv[1]), NULL, 10000000000, &server));
        check(memlane_send(worker, server, TAG, text, sizeof text - 1, NULL, &request));
        check(memlane_request_wait(worker, request, MEMLANE_FOREVER, NULL));
    } else {
        memlane_listener_t listener;
        uint16_t port;
        check(memlane_listen(worker, "127.0.0.1", 0, NULL, &listener));
        check(memlane_listener_port(worker, listener, &port));
        printf("Listening on port %u\n", port);
        fflush(stdout);

        char room[64];
        memlane_completion_t message = {.size = sizeof message};
        check(memlane_receive(worker, MEMLANE_ANY_SOURCE, TAG, MEMLANE_EXACT_TAG, room, sizeof room, NULL, &request));
        check(memlane_request_wait(worker, request, MEMLANE_FOREVER, &message));
        printf("%.*s\n", (int)message.length, room);
    }

    check(memlane_worker_destroy(worker));
    check(memlane_context_destroy(context));
    return 0;
}
