/* The fabric, which is a folder of sockets, one for each process; and the NIC's thread. */
#include "nic.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>

enum { PROCESSES = 1 << (24 - PAIR_BITS), MAX_SOCKETS = 2 * PROCESSES };
/* A doorbell is a plain store, so the thread has to look: often after work, rarely when idle. */
enum { SHORTEST_NAP_NS = 20000, LONGEST_NAP_NS = 1000000 };

static struct peer {
    enum { UNKNOWN, CONNECTED, GONE } state;
    TAILQ_HEAD(, packet) unsent;
    int place;
} peers[PROCESSES];

enum { WAKER, LISTENER };
static struct pollfd sockets[MAX_SOCKETS];
/* The process that each socket writes to; zero for those that are read. */
static uint32_t writes_to[MAX_SOCKETS], own;
static int used;

uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

void wake_nic(void) { eventfd_write(sockets[WAKER].fd, 1); }

static struct sockaddr_un address_of(uint32_t process) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const char *folder = getenv("MLX5_MODEL_FABRIC");
    RULE(folder, "MLX5_MODEL_FABRIC names no folder");
    snprintf(address.sun_path, sizeof address.sun_path, "%s/%u", folder, process);
    return address;
}

static int watch(int fd, short events, uint32_t process) {
    int place = 0;
    while (place < used && sockets[place].fd >= 0)
        place++;
    used = MAX(used, place + 1);
    sockets[place] = (struct pollfd){.fd = fd, .events = events};
    writes_to[place] = process;
    return place;
}

static void drop_socket(int place) {
    close(sockets[place].fd);
    sockets[place].fd = -1;
}

static size_t size_of(const struct packet *packet) { return sizeof *packet + packet->carried; }

/* A peer that has gone shows in the thread's next poll. */
static bool try_send(const struct peer *peer, const struct packet *packet) {
    return send(sockets[peer->place].fd, packet, size_of(packet), MSG_DONTWAIT | MSG_NOSIGNAL) >= 0
           || errno != EAGAIN;
}

void transmit(uint32_t pair, struct packet *packet) {
    uint32_t process = pair >> PAIR_BITS;
    RULE(process && process < PROCESSES, "no queue pair has ever had the number %#x", pair);
    /* No fabric keeps datagrams in a queue without end, as the way through the socket would. */
    if (process == own && packet->transport == DATAGRAM)
        return take_datagram(packet);
    struct peer *peer = &peers[process];
    if (peer->state == UNKNOWN) {
        struct sockaddr_un address = address_of(process);
        int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
        peer->state = connect(fd, (struct sockaddr *)&address, sizeof address) ? GONE : CONNECTED;
        TAILQ_INIT(&peer->unsent);
        peer->place = watch(fd, 0, process);
        if (peer->state == GONE)
            drop_socket(peer->place);
        wake_nic();
    }
    if (peer->state == GONE) {
        process_gone(process);
    } else if (!TAILQ_EMPTY(&peer->unsent) || !try_send(peer, packet)) {
        struct packet *kept = memcpy(zeroes(size_of(packet)), packet, size_of(packet));
        TAILQ_INSERT_TAIL(&peer->unsent, kept, link);
        sockets[peer->place].events = POLLOUT;
        wake_nic();
    }
}

static void write_socket(int place, bool ended) {
    struct peer *peer = &peers[writes_to[place]];
    for (struct packet *packet; (packet = TAILQ_FIRST(&peer->unsent)); free(packet)) {
        if (!ended && !try_send(peer, packet))
            return;
        TAILQ_REMOVE(&peer->unsent, packet, link);
    }
    sockets[place].events = 0;
    if (ended) {
        peer->state = GONE;
        drop_socket(place);
        process_gone(writes_to[place]);
    }
}

static void read_socket(int place) {
    static struct packet *packet;
    packet = packet ?: zeroes(sizeof *packet + CHUNK);
    for (int turn = 0; turn < 64; turn++) {
        ssize_t size = recv(sockets[place].fd, packet, sizeof *packet + CHUNK, MSG_DONTWAIT);
        if (size <= 0)
            return size == 0 || errno != EAGAIN ? drop_socket(place) : (void)0;
        if (packet->verdict == ASKED)
            take_request(memcpy(zeroes(size), packet, size));
        else
            take_answer(packet);
    }
}

static void *run(void *unused) {
    static struct pollfd polled[MAX_SOCKETS];
    prctl(PR_SET_TIMERSLACK, SHORTEST_NAP_NS / 4);
    struct timespec nap = {0};
    for (int number = 0, ready = 0;;) {
        bool watching, worked = ready > 0;
        {
            LOCKED;
            for (int place = 0; place < number; place++) {
                eventfd_t wakes;
                if (!polled[place].revents)
                    continue;
                else if (place == WAKER)
                    eventfd_read(polled[place].fd, &wakes);
                else if (place == LISTENER)
                    watch(accept4(polled[place].fd, NULL, NULL, SOCK_CLOEXEC), POLLIN, 0);
                else if (writes_to[place])
                    write_socket(place, polled[place].revents & (POLLHUP | POLLERR));
                else
                    read_socket(place);
            }
            watching = watch_doorbells(&worked);
            watching |= watch_completions();
            watching |= serve(&worked);
            watching |= watch_deadlines();
            memcpy(polled, sockets, (number = used) * sizeof *polled);
        }
        nap.tv_nsec = worked ? SHORTEST_NAP_NS : MIN(nap.tv_nsec * 5 / 4, LONGEST_NAP_NS);
        nap.tv_nsec = MAX(nap.tv_nsec, SHORTEST_NAP_NS);
        ready = ppoll(polled, number, watching ? &nap : NULL, NULL);
    }
    return unused;
}

/* A child must not keep its parent's part of the NIC alive. */
static void in_child(void) {
    for (int place = 0; place < used; place++)
        drop_socket(place);
}

/* This process's number, which no other has had. */
uint32_t join_fabric(void) {
    if (own)
        return own;
    int listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    for (;;) {
        struct sockaddr_un address = address_of(++own);
        if (!bind(listener, (struct sockaddr *)&address, sizeof address))
            break;
        RULE(errno == EADDRINUSE && own + 1 < PROCESSES, "cannot join the fabric: %m");
    }
    listen(listener, PROCESSES);
    watch(eventfd(0, EFD_CLOEXEC), POLLIN, 0);
    watch(listener, POLLIN, 0);
    pthread_atfork(NULL, NULL, in_child);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    if (pthread_create(&thread, NULL, run, NULL))
        abort();
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return own;
}
