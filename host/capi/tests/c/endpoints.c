/* Listening, endpoint events and closing. Rank 0 is the server. */
#include "suite.h"

static memlane_endpoint_t connected, failed;

static void on_event(memlane_worker_t *self, const memlane_endpoint_event_t *event, void *argument) {
    CHECK(argument == &connected);
    if (event->kind == MEMLANE_ENDPOINT_CONNECTED) connected = event->endpoint;
    if (event->kind == MEMLANE_ENDPOINT_FAILED) {
        CHECK(event->status == MEMLANE_ERROR_PEER_FAILED);
        CHECK(memlane_endpoint_status(self, event->endpoint) == event->status);
        failed = event->endpoint;
    }
}

static bool is_set(memlane_worker_t *self, void *endpoint) { return (void)self, *(memlane_endpoint_t *)endpoint != 0; }

void test_endpoints(void) {
    memlane_request_t request, orphan;
    memlane_listener_t listener = 0;
    memlane_endpoint_t server;
    uint16_t port = 0, their_port;
    OK(memlane_endpoint_establish(worker, peer));
    OK(memlane_endpoint_status(worker, peer));
    barrier();
    OK(memlane_worker_destroy(worker));
    OK(memlane_worker_create(context, NULL, &worker));
    if (rank == 0) {
        OK(memlane_worker_on_endpoint_event(worker, on_event, &connected));
        OK(memlane_listen(worker, "127.0.0.1", 0, "sesame", &listener));
        OK(memlane_listener_port(worker, listener, &port));
    }
    swap(&port, &their_port, sizeof port);
    if (rank == 0) {
        OK(memlane_worker_wait_until(worker, is_set, &connected, PATIENCE));
        OK(memlane_listener_close(worker, listener));
        FAILS(memlane_listener_close(worker, listener), INVALID_ARGUMENT, "listener");
        OK(memlane_receive(worker, connected, 1, MEMLANE_EXACT_TAG, NULL, 0, NULL, &orphan));
        FAILS(memlane_worker_wait_until(worker, is_set, &failed, 1000), TIMED_OUT, "condition");
        barrier();
        OK(memlane_worker_wait_until(worker, is_set, &failed, PATIENCE));
        CHECK(failed == connected && memlane_request_wait(worker, orphan, PATIENCE, NULL) == MEMLANE_ERROR_PEER_FAILED);
        OK(memlane_endpoint_close(worker, failed, MEMLANE_CLOSE_FORCE, &request));
        finish(request);
    } else {
        FAILS(memlane_connect_to(worker, "127.0.0.1", their_port, NULL, PATIENCE, &server), ACCESS, "password");
        OK(memlane_connect_to(worker, "127.0.0.1", their_port, "sesame", MEMLANE_FOREVER, &server));
        barrier();
        FAILS(memlane_endpoint_close(worker, server, 2, &request), UNSUPPORTED, "flags");
        OK(memlane_endpoint_close(worker, server, 0, &request));
        finish(request);
        FAILS(memlane_endpoint_status(worker, server), INVALID_ARGUMENT, "endpoint");
    }
}
