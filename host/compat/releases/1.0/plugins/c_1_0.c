/* The lane `c_1_0`: messages between processes on one machine, over Unix sockets that keep message
 * boundaries. A connection's first packet is the secret from the address; every later one is a
 * message. memlane_plugin.h has the contract of each call. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <memlane_plugin.h>

typedef memlane_plugin_status_t status_t;
enum { MAX_MESSAGE = 32768, BATCH = 16 };

struct address {
  struct { char boot[40]; uint64_t network; } place; /* where the socket can be reached from */
  unsigned char name[16], secret[16];
};

struct link {
  struct link *next;
  int fd, known; /* `known` once the host has given it a cookie */
  memlane_plugin_cookie_t cookie;
};

struct transport {
  const memlane_plugin_host_table_t *host;
  struct address address;
  int listener, poller;
  struct link *links;
  uint8_t inbox[MAX_MESSAGE];
};

static status_t fail(const struct transport *self, status_t status, const char *cause) {
  self->host->set_error(self->host->host, cause);
  return status;
}

static status_t fail_errno(const struct transport *self, status_t status, const char *action) {
  char cause[256];
  snprintf(cause, sizeof cause, "c_1_0 cannot %s: %m", action);
  return fail(self, status, cause);
}

static int new_socket(void) { return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); }

/* An abstract name, which leaves nothing on disk. */
static struct sockaddr_un socket_name(const struct address *address) {
  struct sockaddr_un name = {.sun_family = AF_UNIX};
  memcpy(name.sun_path + 1, address->name, sizeof address->name);
  return name;
}

static int same_user(int fd) {
  struct ucred peer;
  socklen_t size = sizeof peer;
  return !getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) && peer.uid == geteuid();
}

static int watch(struct transport *self, int operation, int fd, struct link *link, uint32_t events) {
  return epoll_ctl(self->poller, operation, fd, &(struct epoll_event){events, {.ptr = link}});
}

/* Takes over `fd`, even when it fails. */
static struct link *add_link(struct transport *self, int fd) {
  struct link *link = malloc(sizeof *link);
  if (!link || watch(self, EPOLL_CTL_ADD, fd, link, EPOLLIN)) return free(link), close(fd), NULL;
  *link = (struct link){.next = self->links, .fd = fd};
  return self->links = link;
}

static void remove_link(struct transport *self, struct link *link) {
  struct link **place = &self->links;
  while (*place != link) place = &(*place)->next;
  *place = link->next;
  watch(self, EPOLL_CTL_DEL, link->fd, link, 0);
  shutdown(link->fd, SHUT_RDWR); /* A forked child may hold the socket too. */
  close(link->fd);
  free(link);
}

static void transport_close(void *transport) {
  struct transport *self = transport;
  while (self->links) remove_link(self, self->links);
  if (self->listener >= 0) close(self->listener);
  if (self->poller >= 0) close(self->poller);
  free(self);
}

static int make_address(struct address *address) {
  struct stat network;
  int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
  if (fd < 0) return -1;
  ssize_t length = read(fd, address->place.boot, sizeof address->place.boot);
  close(fd);
  if (length <= 0 || stat("/proc/self/ns/net", &network)) return -1;
  address->place.network = network.st_ino;
  return getentropy(address->name, sizeof address->name) || getentropy(address->secret, sizeof address->secret);
}

static status_t transport_open(void *instance, uint32_t index, void **transport,
                               memlane_plugin_transport_info_t *info) {
  const memlane_plugin_host_table_t *host = instance;
  if (index > 0) return MEMLANE_PLUGIN_NOT_FOUND;
  struct transport *self = calloc(1, sizeof *self);
  if (!self) return host->set_error(host->host, "out of memory"), MEMLANE_PLUGIN_NO_MEMORY;
  self->host = host;
  self->listener = new_socket();
  self->poller = epoll_create1(EPOLL_CLOEXEC);
  int failed = self->listener < 0 || self->poller < 0 || make_address(&self->address);
  struct sockaddr_un name = socket_name(&self->address);
  if (failed || bind(self->listener, (struct sockaddr *)&name, sizeof name) ||
      listen(self->listener, SOMAXCONN) || watch(self, EPOLL_CTL_ADD, self->listener, NULL, EPOLLIN)) {
    status_t status = fail_errno(self, MEMLANE_PLUGIN_SYSTEM, "listen");
    transport_close(self);
    return status;
  }
  /* The host picks the lane with the lowest cost. Its struct may be shorter or longer than ours. */
  memlane_plugin_transport_info_t ours = {
      .size = info->size, .lane = {"c_1_0"}, .max_message = MAX_MESSAGE, .overhead_ns = 1000,
      .latency_ns = 3000, .bandwidth = strtoull(host->setting(host->host, "bandwidth"), NULL, 10)};
  memcpy(info, &ours, info->size < sizeof ours ? info->size : sizeof ours);
  *transport = self;
  return MEMLANE_PLUGIN_OK;
}

static status_t transport_address(void *transport, uint8_t *address, size_t *length) {
  struct transport *self = transport;
  memcpy(address, &self->address, *length = sizeof self->address);
  return MEMLANE_PLUGIN_OK;
}

static status_t transport_reach(void *transport, const uint8_t *address, size_t length) {
  struct transport *self = transport;
  if (length != sizeof self->address) return fail(self, MEMLANE_PLUGIN_INVALID, "this is no c_1_0 address");
  if (memcmp(address, &self->address.place, sizeof self->address.place))
    return fail(self, MEMLANE_PLUGIN_UNREACHABLE, "c_1_0 needs the same host and network namespace");
  return MEMLANE_PLUGIN_OK;
}

static status_t transport_connect(void *transport, const uint8_t *address, size_t length,
                                  memlane_plugin_cookie_t cookie, memlane_plugin_connection_t *connection) {
  struct transport *self = transport;
  status_t status = transport_reach(self, address, length);
  if (status != MEMLANE_PLUGIN_OK) return status;
  struct address peer;
  memcpy(&peer, address, sizeof peer);
  struct sockaddr_un name = socket_name(&peer);
  int fd = new_socket();
  if (fd < 0) return fail_errno(self, MEMLANE_PLUGIN_SYSTEM, "make a socket");
  errno = EACCES;
  if (connect(fd, (struct sockaddr *)&name, sizeof name) || !same_user(fd) ||
      send(fd, peer.secret, sizeof peer.secret, MSG_NOSIGNAL) < 0) {
    status = fail_errno(self, MEMLANE_PLUGIN_PEER_FAILED, "connect");
    close(fd);
    return status;
  }
  struct link *link = add_link(self, fd);
  if (!link) return fail_errno(self, MEMLANE_PLUGIN_SYSTEM, "watch a socket");
  link->known = 1;
  link->cookie = cookie;
  *connection = (uintptr_t)link;
  return MEMLANE_PLUGIN_OK;
}

static void transport_disconnect(void *transport, memlane_plugin_connection_t connection) {
  remove_link(transport, (struct link *)(uintptr_t)connection);
}

/* The kernel takes a packet whole or not at all, so nothing is ever pending. */
static status_t transport_send(void *transport, memlane_plugin_connection_t connection,
                               const memlane_plugin_iovec_t *pieces, size_t count, uint32_t flags,
                               memlane_plugin_token_t token) {
  struct transport *self = transport;
  struct link *link = (struct link *)(uintptr_t)connection;
  (void)token;
  if (flags & ~(uint32_t)MEMLANE_PLUGIN_SEND_DEFERRABLE) return fail(self, MEMLANE_PLUGIN_UNSUPPORTED, "unknown flag");
  struct msghdr packet = {.msg_iov = (struct iovec *)pieces, .msg_iovlen = count};
  if (sendmsg(link->fd, &packet, MSG_NOSIGNAL) >= 0) return MEMLANE_PLUGIN_OK;
  if (errno == EPIPE || errno == ECONNRESET) return fail_errno(self, MEMLANE_PLUGIN_PEER_FAILED, "send");
  if (errno != EAGAIN) return fail_errno(self, MEMLANE_PLUGIN_SYSTEM, "send");
  watch(self, EPOLL_CTL_MOD, link->fd, link, EPOLLIN | EPOLLOUT); /* Wakes the worker when there is room. */
  return MEMLANE_PLUGIN_BUSY;
}

static void receive(struct transport *self, struct link *link, const memlane_plugin_event_table_t *events, void *context) {
  for (int i = 0; i < BATCH; i++) {
    ssize_t length = recv(link->fd, self->inbox, sizeof self->inbox, 0);
    /* A reset is reported ahead of the packets that are still queued. */
    if (length < 0 && (errno == EAGAIN || errno == ECONNRESET)) return;
    if (!link->known) {
      if (length != sizeof self->address.secret || memcmp(self->inbox, self->address.secret, length)) {
        remove_link(self, link);
        return;
      }
      link->known = 1;
      link->cookie = events->accepted(context, (uintptr_t)link);
    } else if (length > 0) {
      events->message(context, link->cookie, self->inbox, length);
    } else {
      watch(self, EPOLL_CTL_DEL, link->fd, link, 0);
      events->failed(context, link->cookie, MEMLANE_PLUGIN_PEER_FAILED, "the peer closed its socket");
      return;
    }
  }
}

static int32_t transport_progress(void *transport, uint32_t flags, const memlane_plugin_event_table_t *events, void *context) {
  struct transport *self = transport;
  if (flags & ~(uint32_t)MEMLANE_PLUGIN_PROGRESS_HOUSEKEEPING) return fail(self, MEMLANE_PLUGIN_UNSUPPORTED, "unknown flag");
  struct epoll_event ready[BATCH];
  int count = epoll_wait(self->poller, ready, BATCH, 0);
  for (int i = 0; i < count; i++) {
    struct link *link = ready[i].data.ptr;
    if (link) {
      if (ready[i].events & EPOLLOUT) watch(self, EPOLL_CTL_MOD, link->fd, link, EPOLLIN);
      receive(self, link, events, context);
      continue;
    }
    int fd = accept4(self->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (fd >= 0 && same_user(fd)) add_link(self, fd);
    else if (fd >= 0) close(fd);
  }
  return count < 0 ? 0 : count;
}

static int32_t transport_wakeup_fd(void *transport) { return ((struct transport *)transport)->poller; }

/* The poller is readable whenever there is work, so there is nothing to prepare. */
static status_t transport_arm(void *transport) { return (void)transport, MEMLANE_PLUGIN_OK; }

/* The host's table is all the state that an instance of this plugin needs. */
static status_t plugin_open(const memlane_plugin_host_table_t *host, void **instance) {
  *instance = (void *)host;
  return MEMLANE_PLUGIN_OK;
}

static const memlane_plugin_transport_table_t transport_table = {
    .size = sizeof transport_table, .open = transport_open, .close = transport_close,
    .address = transport_address, .reach = transport_reach, .connect = transport_connect,
    .disconnect = transport_disconnect, .send = transport_send, .progress = transport_progress,
    .wakeup_fd = transport_wakeup_fd, .arm = transport_arm};

static const memlane_plugin_table_t plugin_table = {
    .size = sizeof plugin_table, .open = plugin_open, .transport = &transport_table};

MEMLANE_PLUGIN_EXPORT(c_1_0, "0.1.0",
                      "lane=c_1_0\n"
                      "setting=bandwidth size 2GiB The bytes per second that routing assumes for this lane\n",
                      plugin_table);
