/* `checked MISUSE [KIND]` sends a message to itself, through memory of that kind. MISUSE is `none`,
 * `freed`, which shows that a checker sees what happens inside the library, or `leak`. */
#include <memlane.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { LENGTH = 300000 };

#define OK(call) ((call) >= 0 ? (void)0 : (fprintf(stderr, "%s: %s\n", #call, memlane_last_error()), exit(1)))

static void move(memlane_worker_t *worker, void *to, const void *from) {
    const void *address;
    size_t length;
    memlane_endpoint_t self;
    memlane_request_t send, receive;
    OK(memlane_worker_address(worker, &address, &length));
    OK(memlane_connect(worker, address, length, &self));
    OK(memlane_receive(worker, self, 1, MEMLANE_EXACT_TAG, to, LENGTH, NULL, &receive));
    OK(memlane_send(worker, self, 1, from, LENGTH, NULL, &send));
    OK(memlane_request_wait(worker, send, MEMLANE_FOREVER, NULL));
    OK(memlane_request_wait(worker, receive, MEMLANE_FOREVER, NULL));
}

int main(int argc, char **argv) {
    if (argc < 2) return 2;
    memlane_context_t *context;
    memlane_worker_t *worker;
    OK(memlane_context_create(NULL, &context));
    OK(memlane_worker_create(context, NULL, &worker));

    void *between;
    memlane_mem_t handle;
    memlane_alloc_params_t params = {.size = sizeof params, .kind = argc > 2 ? argv[2] : NULL};
    OK(memlane_mem_alloc(worker, LENGTH, &params, &between, &handle));
    char *volatile sent = malloc(LENGTH), *received = malloc(LENGTH);
    if (!sent || !received) return 1;
    memset(sent, 'm', LENGTH);
    if (strcmp(argv[1], "freed") == 0) free(sent);
    move(worker, between, sent);
    move(worker, received, between);
    if (received[0] == 'm' && received[LENGTH - 1] == 'm') puts("sent");
    if (strcmp(argv[1], "freed") != 0) free(sent);
    free(received);

    OK(memlane_worker_destroy(worker));
    /* Several, since a stale pointer on the stack may hide one. */
    for (int i = 0; i < 3 && strcmp(argv[1], "leak") == 0; i++) sent = malloc(LENGTH);
    OK(memlane_context_destroy(context));
    return 0;
}
