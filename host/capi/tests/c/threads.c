/* Thread-safe workers, and callbacks that call back in while their lock is held. */
#include <pthread.h>
#include <semaphore.h>

#include "suite.h"

enum { THREADS = 3, ROUNDS = 50 };
static memlane_worker_t *shared;
static memlane_endpoint_t partner;
static sem_t answered;

static void exchange(uint64_t tag, uint64_t value) {
    uint64_t got;
    memlane_request_t send, receive;
    OK(memlane_receive(shared, partner, tag, MEMLANE_EXACT_TAG, &got, sizeof got, NULL, &receive));
    OK(memlane_send(shared, partner, tag, &value, sizeof value, NULL, &send));
    OK(memlane_request_wait(shared, send, PATIENCE, NULL));
    OK(memlane_request_wait(shared, receive, MEMLANE_FOREVER, NULL));
    CHECK(got == value);
}

static void *converse(void *tag) {
    for (uint64_t round = 0; round < ROUNDS; round++) exchange((uintptr_t)tag, (uintptr_t)tag * 1000 + round);
    return NULL;
}

static void on_message(memlane_worker_t *self, const memlane_active_message_t *message, void *main_thread) {
    CHECK(self == shared && message->length == 0 && !pthread_equal(pthread_self(), *(pthread_t *)main_thread));
    exchange(THREADS, 1);
    FAILS(memlane_worker_destroy(self), INVALID_ARGUMENT, "callback");
    sem_post(&answered);
}

void test_threads(void) {
    pthread_t threads[THREADS], main_thread = pthread_self();
    shared = join(MEMLANE_WORKER_THREAD_SAFE, &partner);
    FAILS(memlane_worker_wait(shared, 0), UNSUPPORTED, "memlane_worker_wait_until");
    for (uintptr_t i = 0; i < THREADS; i++) CHECK(pthread_create(&threads[i], NULL, converse, (void *)i) == 0);
    for (int i = 0; i < THREADS; i++) CHECK(pthread_join(threads[i], NULL) == 0);
    OK(memlane_worker_destroy(shared));

    /* Only the progress thread can run this handler. The messages are on their way before there is
     * one, since a handler that waits for the peer keeps this thread out. */
    memlane_request_t request;
    shared = join(MEMLANE_WORKER_PROGRESS_THREAD, &partner);
    CHECK(sem_init(&answered, 0, 0) == 0);
    OK(memlane_active_send(shared, partner, 1, NULL, 0, NULL, 0, NULL, &request));
    OK(memlane_request_wait(shared, request, PATIENCE, NULL));
    OK(memlane_active_set_handler(shared, 1, on_message, &main_thread));
    CHECK(sem_wait(&answered) == 0);
    barrier();
    OK(memlane_worker_destroy(shared));
}
