/*
 * Memlane moves bytes between processes, wherever the bytes live.
 *
 * A context loads the plugins. A worker sends and receives, and two of them meet by exchanging
 * addresses. An operation yields a request, whose result is taken exactly once: by a test, a
 * wait, a callback or the completion queue. Its buffer stays valid until then.
 *
 * Rules that hold throughout:
 * - A negative status is an error, and memlane_last_error() has its cause in words. An operation
 *   whose call fails has not started.
 * - A struct that starts with `size` grows only at its end. Set `size` to its sizeof, for outputs
 *   too. Zero means default, and so does a null pointer to parameters or options. Unknown flags,
 *   and unknown fields that are not zero, give MEMLANE_ERROR_UNSUPPORTED.
 * - A null or stale handle gives MEMLANE_ERROR_INVALID_ARGUMENT. Memory handles and remote keys
 *   serve every worker of their context. Other handles that are integers mean something only to the
 *   worker that made them.
 * - One thread at a time uses a worker, unless it was made thread-safe; the same goes for a group
 *   and for a halo plan. Contexts and allocations are thread-safe. Nothing is destroyed while a
 *   call is using it.
 * - Callbacks run only while their worker makes progress, and never inside one another. They may
 *   call anything but memlane_worker_destroy() on it, and must return: no exception, no longjmp.
 *   What they are given is valid until then.
 * - A process may fork at any time, and goes on unharmed. The child may use an inherited context,
 *   and make workers of its own. It may destroy an inherited worker, allocation, group or halo
 *   plan, which only ends its handle; any other call on one, or on a worker's listener, endpoint,
 *   request or memory, gives MEMLANE_ERROR_INVALID_ARGUMENT. Memory from memlane_mem_alloc() and
 *   a plan's buffers may still be the parent's, so the child must not write to them.
 * - Time-outs are in nanoseconds. A negative one, such as MEMLANE_FOREVER, sets no limit.
 *
 * This file is generated from the Rust sources by host/capi/tests/header.rs.
 */

#ifndef MEMLANE_H
#define MEMLANE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MEMLANE_VERSION_MAJOR 1
#define MEMLANE_VERSION_MINOR 1
#define MEMLANE_VERSION_PATCH 0

// Worker flag: any number of threads may use it at once.
#define MEMLANE_WORKER_THREAD_SAFE UINT64_C(0x1)

// Worker flag: a thread makes progress and runs callbacks. It implies MEMLANE_WORKER_THREAD_SAFE.
#define MEMLANE_WORKER_PROGRESS_THREAD UINT64_C(0x2)

// Close flag: do not wait for the peer, and cancel every request that names it.
#define MEMLANE_CLOSE_FORCE UINT64_C(0x1)

// Endpoint event: a peer for which there was no endpoint has connected.
#define MEMLANE_ENDPOINT_CONNECTED 1

// Endpoint event: the peer died or closed its side. Messages that had arrived can still be
// received. Close the endpoint to free it.
#define MEMLANE_ENDPOINT_FAILED 2

// Operation flag: the CPU can use the buffer, so no driver need be asked about it.
#define MEMLANE_OP_HOST_MEMORY UINT64_C(0x1)

// Operation flag: `buffer` is an array of `length` memlane_iovec_t, which is copied at once.
#define MEMLANE_OP_IOVEC UINT64_C(0x2)

// Operation flag: the buffer is `count` items of `length` bytes, whose starts are `stride` apart.
#define MEMLANE_OP_STRIDED UINT64_C(0x4)

// Operation flag: wait for the work that is now in `stream`. The stream never waits in turn.
#define MEMLANE_OP_AFTER_STREAM UINT64_C(0x8)

// Flag of tagged sends: complete only after a receive has matched.
#define MEMLANE_OP_SYNCHRONOUS UINT64_C(0x10)

// Flag of tagged sends: carry `immediate` to the receiver's completion.
#define MEMLANE_OP_IMMEDIATE UINT64_C(0x20)

// Operation flag: `buffer` is a memlane_packer_t, which is copied at once, for `length` packed bytes.
#define MEMLANE_OP_PACKED UINT64_C(0x40)

// Completion flag: the message carried `immediate`.
#define MEMLANE_COMPLETION_IMMEDIATE 1

// The mask that compares the whole tag.
#define MEMLANE_EXACT_TAG UINT64_C(0xffffffffffffffff)

// The mask that accepts every tag.
#define MEMLANE_ANY_TAG UINT64_C(0x0)

// The longest header of an active message.
#define MEMLANE_ACTIVE_MAX_HEADER 1024

// Allocation flag: use `device` instead of the calling thread's current device.
#define MEMLANE_ALLOC_ON_DEVICE UINT64_C(0x1)

// Access flag: peers may get.
#define MEMLANE_ACCESS_READ UINT64_C(0x1)

// Access flag: peers may put, and use atomics.
#define MEMLANE_ACCESS_WRITE UINT64_C(0x2)

// Atomic: wrapping addition.
#define MEMLANE_ATOMIC_ADD 0

// Atomic: bitwise and.
#define MEMLANE_ATOMIC_AND 1

// Atomic: bitwise or.
#define MEMLANE_ATOMIC_OR 2

// Atomic: bitwise exclusive or.
#define MEMLANE_ATOMIC_XOR 3

// Atomic: replaces the integer.
#define MEMLANE_ATOMIC_SWAP 4

// Atomic: replaces the integer if it equals `compare`.
#define MEMLANE_ATOMIC_COMPARE_SWAP 5

// Pointer flag: the CPU may use the memory like any other.
#define MEMLANE_POINTER_HOST_ACCESSIBLE UINT64_C(0x1)

// Halo flag: do without one receive buffer, so that host data on this node is not copied at all.
// Each segment is then found with memlane_halo_received().
#define MEMLANE_HALO_IN_PLACE UINT64_C(0x1)

// A time-out that never ends.
#define MEMLANE_FOREVER -1

// Memory of any kind that belongs to no worker, and is not registered.
typedef struct memlane_allocation_t memlane_allocation_t;

// The loaded plugins and the settings.
typedef struct memlane_context_t memlane_context_t;

// Processes that are numbered from zero, such as those of an MPI communicator. Every rank makes
// the same calls on it in the same order. Two ranks connect when they first need each other.
typedef struct memlane_group_t memlane_group_t;

// An exchange with fixed neighbours, which owns its buffers. Each round: get the send buffer, pack
// it, start, compute, wait, and unpack. Neighbours give the same item size in each round.
//
// With device memory, all of that is in the order of one stream. Unless MEMLANE_HALO_STREAMS is
// set, starting also blocks the host until the stream has packed, and waiting until the neighbours
// have.
//
// A call that is refused changes nothing. After any other error the plan keeps failing, and so do
// its neighbours'.
typedef struct memlane_halo_t memlane_halo_t;

// Sends and receives. Nothing moves unless it makes progress, which every wait does.
typedef struct memlane_worker_t memlane_worker_t;

// Zero for success, negative for an error, and positive for an outcome that is neither.
typedef int32_t memlane_status_t;

// For memlane_context_create().
typedef struct memlane_context_params_t {
  uint64_t size;
  // None is defined.
  uint64_t flags;
  // Strings such as "transports=shm,tcp", then a null pointer. They override MEMLANE_*
  // variables and the settings file.
  const char *const *settings;
} memlane_context_params_t;

// For memlane_worker_create().
typedef struct memlane_worker_params_t {
  uint64_t size;
  // MEMLANE_WORKER_* flags.
  uint64_t flags;
} memlane_worker_params_t;

// Whether a wait is over. It runs like a callback, many times.
typedef bool (*memlane_condition_t)(memlane_worker_t *worker, void *argument);

// A peer, as one worker sees it. Never zero.
typedef uint64_t memlane_endpoint_t;

// An operation whose result has not been taken yet. Never zero.
typedef uint64_t memlane_request_t;

// News about an endpoint.
typedef struct memlane_endpoint_event_t {
  uint64_t size;
  memlane_endpoint_t endpoint;
  // One of MEMLANE_ENDPOINT_*. Ignore those that you do not know.
  uint32_t kind;
  // Why it failed; memlane_last_error() has the words.
  memlane_status_t status;
} memlane_endpoint_event_t;

// Hears of peers that connect or fail.
typedef void (*memlane_endpoint_callback_t)(memlane_worker_t *worker,
                                            const memlane_endpoint_event_t *event,
                                            void *argument);

// A TCP port on which a worker gives out its address. Never zero.
typedef uint64_t memlane_listener_t;

// The result of a request, or the description of a message. Fields that do not apply are zero.
typedef struct memlane_completion_t {
  uint64_t size;
  // The operation's own status.
  memlane_status_t status;
  // MEMLANE_COMPLETION_* flags.
  uint32_t flags;
  // The length of the message as it was sent, also if it was truncated.
  size_t length;
  // The message's whole tag.
  uint64_t tag;
  // Who sent it.
  memlane_endpoint_t source;
  // The immediate data that it carried.
  uint64_t immediate;
  // The old value of an atomic that fetches.
  uint64_t value;
  // What was given to memlane_request_enqueue() or memlane_request_on_complete().
  void *argument;
} memlane_completion_t;

// Takes a request's result.
typedef void (*memlane_completion_callback_t)(memlane_worker_t *worker,
                                              const memlane_completion_t *completion,
                                              void *argument);

// A memory handle: registered memory. Every worker of the context can use it, until it is released or
// the worker that made it is destroyed. Never zero.
typedef uint64_t memlane_mem_t;

// The options of one operation. The two sides of a message may differ in shape and in kind of
// memory. A field that needs a flag is refused without it.
typedef struct memlane_options_t {
  uint64_t size;
  // MEMLANE_OP_* flags.
  uint64_t flags;
  // A memory handle that holds the buffer, so that no driver need be asked. It is checked.
  memlane_mem_t mem;
  // For tagged messages: a space of tags that nothing on another channel matches, not even a
  // wildcard. Those from 0xff00 up are Memlane's own.
  uint64_t channel;
  // For MEMLANE_OP_IMMEDIATE.
  uint64_t immediate;
  // For MEMLANE_OP_AFTER_STREAM: a CUstream or hipStream_t; null is the default stream.
  void *stream;
  // For MEMLANE_OP_STRIDED.
  size_t count;
  // For MEMLANE_OP_STRIDED, in bytes.
  size_t stride;
} memlane_options_t;

// A message that was claimed or held. It stays, and counts against its sender's window, until it
// is received or released. Never zero.
typedef uint64_t memlane_message_t;

// An active message in its handler. Unless the handler holds it, it is released afterwards.
typedef struct memlane_active_message_t {
  uint64_t size;
  memlane_endpoint_t source;
  const void *header;
  size_t header_length;
  // The payload in host memory. Null if it is still with the sender: hold the message and
  // receive it.
  const void *data;
  // The length of the payload, wherever that is.
  size_t length;
} memlane_active_message_t;

// Runs for each active message, in the order in which its sender sent them.
typedef void (*memlane_active_handler_t)(memlane_worker_t *worker,
                                         const memlane_active_message_t *message,
                                         void *argument);

// For memlane_mem_alloc() and memlane_allocation_create().
typedef struct memlane_alloc_params_t {
  uint64_t size;
  // MEMLANE_ALLOC_* flags.
  uint64_t flags;
  // Such as "cuda" or "rocm-managed". Null means "host".
  const char *kind;
  // For MEMLANE_ALLOC_ON_DEVICE: an index from memlane_context_devices().
  uint64_t device;
} memlane_alloc_params_t;

// A remote key: access to one memory handle of one peer. Every worker of the context can use it, for
// as long as a memory handle, and goes by its own endpoint for that peer. Never zero.
typedef uint64_t memlane_key_t;

// What a remote key gives access to.
typedef struct memlane_key_info_t {
  uint64_t size;
  // The peer that owns the memory.
  memlane_endpoint_t endpoint;
  // The memory's first address, in the peer's process.
  uint64_t address;
  uint64_t length;
  // Its first byte in this process, or null if it is not mapped here. Valid while the key is.
  void *local_pointer;
} memlane_key_info_t;

// An atomic operation on an aligned, unsigned integer.
typedef struct memlane_atomic_t {
  uint64_t size;
  // One of MEMLANE_ATOMIC_*.
  uint32_t op;
  // The integer's bytes: 4, or 8, which is the default. With 4, only low halves count.
  uint32_t width;
  uint64_t operand;
  // For MEMLANE_ATOMIC_COMPARE_SWAP.
  uint64_t compare;
} memlane_atomic_t;

// What a pointer points to.
typedef struct memlane_pointer_info_t {
  uint64_t size;
  // MEMLANE_POINTER_* flags.
  uint64_t flags;
  // The name of its kind, such as "host" or "cuda".
  char kind[64];
  // Its device. Zero for ordinary memory.
  uint8_t device_uuid[16];
} memlane_pointer_info_t;

// Fills `all` with the `length` bytes at `mine` of every rank, in the order of the ranks, and
// returns zero. Anything else is a failure.
typedef int (*memlane_allgather_t)(const void *mine, void *all, size_t length, void *argument);

// For memlane_group_create().
typedef struct memlane_group_params_t {
  uint64_t size;
  // None is defined.
  uint64_t flags;
} memlane_group_params_t;

// One of MEMLANE_TYPE_*.
typedef uint32_t memlane_type_t;

// One of MEMLANE_REDUCE_*.
typedef uint32_t memlane_reduce_op_t;

// Consecutive items of a halo buffer that go to one rank, or come from it.
typedef struct memlane_halo_segment_t {
  int64_t rank;
  // It may be zero.
  size_t count;
} memlane_halo_segment_t;

// For memlane_halo_create().
typedef struct memlane_halo_params_t {
  uint64_t size;
  // MEMLANE_HALO_* flags.
  uint64_t flags;
  // The item size that the buffers have room for at first. Neighbours give the same. Zero means 8.
  size_t item_size;
  // Where the buffers lie. Null means host memory.
  const memlane_alloc_params_t *memory;
} memlane_halo_params_t;

// The route between this rank and one neighbour.
typedef struct memlane_halo_route_t {
  uint64_t size;
  int64_t rank;
  // How its data gets here: "in_place", "copy", "put" or "staged".
  const char *method;
  // The lanes that carry it, separated by commas.
  const char *lanes;
  // Why it is not mapped. Empty if it is.
  const char *note;
} memlane_halo_route_t;

// A plugin that was found.
typedef struct memlane_plugin_report_t {
  uint64_t size;
  const char *name;
  // Its file; null if it is linked in.
  const char *path;
  // "loaded", "skipped" or "rejected".
  const char *state;
  // Why it is not loaded. May be empty.
  const char *reason;
  const char *version;
  // The lanes that it names, separated by commas.
  const char *lanes;
} memlane_plugin_report_t;

// A setting and its value.
typedef struct memlane_setting_info_t {
  uint64_t size;
  // Such as "eager_limit".
  const char *name;
  // Such as "MEMLANE_EAGER_LIMIT".
  const char *variable;
  // Its type, such as "size".
  const char *kind;
  const char *value;
  const char *default_value;
  // "default", "api", "environment", or the path of the settings file.
  const char *source;
  const char *help;
} memlane_setting_info_t;

// A device that has memory.
typedef struct memlane_device_info_t {
  uint64_t size;
  uint64_t index;
  const char *name;
  const char *pci_address;
  // The same in every process, whatever its visibility mask.
  uint8_t uuid[16];
} memlane_device_info_t;

// Is given each counter, in the order of their names.
typedef void (*memlane_counter_visitor_t)(const char *name, uint64_t value, void *argument);

// One opened device of a transport.
typedef struct memlane_lane_info_t {
  uint64_t size;
  const char *name;
  // Empty unless the lane has several.
  const char *device;
  // The device's model. May be empty.
  const char *model;
  // What to know about it. May be empty.
  const char *note;
  // The estimated one-way time of a small message.
  uint64_t latency_ns;
  // The estimated speed of a large one.
  uint64_t bytes_per_s;
} memlane_lane_info_t;

// The first choice for a range of sizes, between contiguous buffers of one kind.
typedef struct memlane_route_info_t {
  uint64_t size;
  const char *kind;
  size_t min_size;
  // SIZE_MAX if there is no limit.
  size_t max_size;
  // Such as "eager" or "rendezvous_get".
  const char *protocol;
  // The lanes that carry the payload, separated by commas.
  const char *lanes;
} memlane_route_info_t;

// One piece of a buffer, laid out like struct iovec. Pieces may be of different kinds of memory.
typedef struct memlane_iovec_t {
  void *address;
  size_t length;
} memlane_iovec_t;

// Fills all `length` bytes with those of the message from `offset`. Ranges come in rising order, but
// may start anywhere, and one that the lane had no room for is asked for again.
typedef memlane_status_t (*memlane_pack_t)(void *argument, size_t offset, void *bytes, size_t length);

// Takes `length` bytes of the message from `offset`. Each range comes once, in rising order.
typedef memlane_status_t (*memlane_unpack_t)(void *argument,
                                             size_t offset,
                                             const void *bytes,
                                             size_t length);

// For MEMLANE_OP_PACKED. A send or put needs `pack`, and a receive or get `unpack`. They run inside any
// call on the worker until the operation completes, and must not call Memlane. Any status but
// MEMLANE_OK fails the operation.
typedef struct memlane_packer_t {
  uint64_t size;
  memlane_pack_t pack;
  memlane_unpack_t unpack;
  void *argument;
} memlane_packer_t;

// Success.
#define MEMLANE_OK 0

// The request has not completed, or the worker has work to do.
#define MEMLANE_PENDING 1

// There is no such message or completion now.
#define MEMLANE_EMPTY 2

// An argument, handle, address or key is not valid.
#define MEMLANE_ERROR_INVALID_ARGUMENT -1

// A setting has a name or value that cannot be used.
#define MEMLANE_ERROR_BAD_SETTING -2

// This version, these lanes or this memory cannot do it.
#define MEMLANE_ERROR_UNSUPPORTED -3

// Memory ran out.
#define MEMLANE_ERROR_NO_MEMORY -4

// Another limit was reached.
#define MEMLANE_ERROR_LIMIT -5

// No lane reaches the peer.
#define MEMLANE_ERROR_UNREACHABLE -6

// The peer died, closed the connection, broke the protocol or could not do its part.
#define MEMLANE_ERROR_PEER_FAILED -7

// The request was cancelled, or its endpoint was closed.
#define MEMLANE_ERROR_CANCELLED -8

// The buffer was too short.
#define MEMLANE_ERROR_TRUNCATED -9

// A key does not allow this range, its memory was released, or a password is wrong.
#define MEMLANE_ERROR_ACCESS -10

// A device or its driver failed.
#define MEMLANE_ERROR_DEVICE -11

// A system call failed.
#define MEMLANE_ERROR_SYSTEM -12

// A wait ran out of time. What it waited for is still pending.
#define MEMLANE_ERROR_TIMED_OUT -13

// A plugin broke its contract.
#define MEMLANE_ERROR_PLUGIN -14

// A bug in Memlane. Destroy the worker.
#define MEMLANE_ERROR_INTERNAL -15

// The request of an operation that succeeded within its call and has nothing to tell. It may be
// ignored, or treated like any other.
#define MEMLANE_REQUEST_DONE 1

// The source that accepts every peer. Such a receive stays posted when a peer fails.
#define MEMLANE_ANY_SOURCE 0

#define MEMLANE_TYPE_INT32 1

#define MEMLANE_TYPE_UINT32 2

#define MEMLANE_TYPE_INT64 3

#define MEMLANE_TYPE_UINT64 4

#define MEMLANE_TYPE_FLOAT 5

#define MEMLANE_TYPE_DOUBLE 6

// The sum. Integers wrap.
#define MEMLANE_REDUCE_SUM 1

// The least, or a NaN if there is one.
#define MEMLANE_REDUCE_MIN 2

// The greatest, or a NaN if there is one.
#define MEMLANE_REDUCE_MAX 3

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The version of the library, such as "1.0.0".
const char *memlane_version(void);

// A few words for a status. Never null.
const char *memlane_status_name(memlane_status_t status);

// The cause of the last error that this thread was given, by a call or in a callback. It is
// valid until the next such error, and never null.
const char *memlane_last_error(void);

// Reads the settings and loads the plugins.
memlane_status_t memlane_context_create(const memlane_context_params_t *params,
                                        memlane_context_t **context);

// Ends the handle. The context's workers and allocations keep working.
memlane_status_t memlane_context_destroy(memlane_context_t *context);

// Makes a worker, with every lane that the settings allow.
memlane_status_t memlane_worker_create(memlane_context_t *context,
                                       const memlane_worker_params_t *params,
                                       memlane_worker_t **worker);

// Ends a worker and everything that it made. Pending requests are abandoned without their
// callbacks, and nothing touches their buffers afterwards. Sends that had completed still arrive.
// If other workers use one of its memory handles, release that first, or keep the memory valid until
// they are destroyed too.
memlane_status_t memlane_worker_destroy(memlane_worker_t *worker);

// The bytes that peers need to reach the worker, valid while it lives. Whoever has them can
// connect, so treat them as a secret.
memlane_status_t memlane_worker_address(memlane_worker_t *worker,
                                        const void **address,
                                        size_t *length);

// Does the work that is due, without blocking, and runs callbacks. Returns how many things
// happened, or a negative status.
int memlane_worker_progress(memlane_worker_t *worker);

// Makes progress until `condition` holds. The wait spins, yields and then sleeps, so the
// condition must depend only on the worker and its callbacks.
memlane_status_t memlane_worker_wait_until(memlane_worker_t *worker,
                                           memlane_condition_t condition,
                                           void *argument,
                                           int64_t timeout_ns);

// Makes progress until something happens or memlane_worker_wake() is called. Thread-safe workers
// refuse it, since another thread may see the event first; use memlane_worker_wait_until().
memlane_status_t memlane_worker_wait(memlane_worker_t *worker, int64_t timeout_ns);

// Ends the present or next memlane_worker_wait(), and makes the wake-up descriptor readable. Any
// thread may call it on any live worker, even in a signal handler.
memlane_status_t memlane_worker_wake(memlane_worker_t *worker);

// A descriptor for poll() or epoll. After memlane_worker_arm() has succeeded, it becomes readable
// when there is work; it may also do so when there is none. Never read or close it.
memlane_status_t memlane_worker_wakeup_fd(memlane_worker_t *worker, int *fd);

// Prepares to sleep on the wake-up descriptor. On MEMLANE_PENDING there is work: make progress,
// look at your requests, and try again. Any other call on the worker undoes it.
memlane_status_t memlane_worker_arm(memlane_worker_t *worker);

// The endpoint for a worker's address, which may be this worker's. Asking again gives the same
// one until it is closed. The connection is made at first use. Padding after the address is ignored.
memlane_status_t memlane_connect(memlane_worker_t *worker,
                                 const void *address,
                                 size_t length,
                                 memlane_endpoint_t *endpoint);

// Connects now if nothing has yet, so that the peer hears of it and its death is noticed.
memlane_status_t memlane_endpoint_establish(memlane_worker_t *worker,
                                            memlane_endpoint_t endpoint);

// Why nothing can be sent to the endpoint, or MEMLANE_OK.
memlane_status_t memlane_endpoint_status(memlane_worker_t *worker,
                                         memlane_endpoint_t endpoint);

// The address of the endpoint's peer, valid until the endpoint is closed.
memlane_status_t memlane_endpoint_address(memlane_worker_t *worker,
                                          memlane_endpoint_t endpoint,
                                          const void **address,
                                          size_t *length);

// Closes an endpoint once its sends, matched receives and one-sided operations have ended.
// Receives that still wait for it are cancelled, and the peer sees its own endpoint fail. A close
// with MEMLANE_CLOSE_FORCE may follow one without. Either completes when no buffer is in use.
// The peer's sends that complete meanwhile still arrive, for receives from any source.
memlane_status_t memlane_endpoint_close(memlane_worker_t *worker,
                                        memlane_endpoint_t endpoint,
                                        uint64_t flags,
                                        memlane_request_t *request);

// Sets the worker's callback for endpoint events; null removes it.
memlane_status_t memlane_worker_on_endpoint_event(memlane_worker_t *worker,
                                                  memlane_endpoint_callback_t callback,
                                                  void *argument);

// Listens on a host name or address, such as "::" for all; port 0 picks a port. Whoever reaches
// it and knows `password`, which may be null and never travels, can connect. New peers
// are reported as MEMLANE_ENDPOINT_CONNECTED.
memlane_status_t memlane_listen(memlane_worker_t *worker,
                                const char *host,
                                uint16_t port,
                                const char *password,
                                memlane_listener_t *listener);

// The port that a listener is bound to.
memlane_status_t memlane_listener_port(memlane_worker_t *worker,
                                       memlane_listener_t listener,
                                       uint16_t *port);

// Stops a listener. Its peers stay connected.
memlane_status_t memlane_listener_close(memlane_worker_t *worker,
                                        memlane_listener_t listener);

// Connects to the worker that listens on a host and port. It makes progress while it waits, and
// keeps other threads out of the worker.
memlane_status_t memlane_connect_to(memlane_worker_t *worker,
                                    const char *host,
                                    uint16_t port,
                                    const char *password,
                                    int64_t timeout_ns,
                                    memlane_endpoint_t *endpoint);

// Returns MEMLANE_PENDING, or else the operation's status, which ends the request. `completion`
// may be null. It makes no progress.
memlane_status_t memlane_request_test(memlane_worker_t *worker,
                                      memlane_request_t request,
                                      memlane_completion_t *completion);

// Makes progress until the request completes, and returns the operation's status. That ends the
// request, unless it is MEMLANE_ERROR_TIMED_OUT. `completion` may be null.
memlane_status_t memlane_request_wait(memlane_worker_t *worker,
                                      memlane_request_t request,
                                      int64_t timeout_ns,
                                      memlane_completion_t *completion);

// Whether the operation may still use its buffer. It leaves the result where it is.
memlane_status_t memlane_request_is_pending(memlane_worker_t *worker,
                                            memlane_request_t request,
                                            bool *is_pending);

// Hands the result to `callback` during progress, also if the request has completed already.
memlane_status_t memlane_request_on_complete(memlane_worker_t *worker,
                                             memlane_request_t request,
                                             memlane_completion_callback_t callback,
                                             void *argument);

// Hands the result to the worker's completion queue, together with `argument`.
memlane_status_t memlane_request_enqueue(memlane_worker_t *worker,
                                         memlane_request_t request,
                                         void *argument);

// Lets the operation run on, and drops its result. Its buffer stays in use until it ends.
memlane_status_t memlane_request_detach(memlane_worker_t *worker, memlane_request_t request);

// Withdraws a receive that has not matched or a send that has not left; it then completes with
// MEMLANE_ERROR_CANCELLED. Anything else takes its normal course. Either way, the result is still
// to be taken. `cancelled` may be null.
memlane_status_t memlane_request_cancel(memlane_worker_t *worker,
                                        memlane_request_t request,
                                        bool *cancelled);

// Takes the oldest result in the completion queue, or returns MEMLANE_EMPTY. The operation's
// status is in `completion`. It makes no progress.
memlane_status_t memlane_queue_poll(memlane_worker_t *worker,
                                    memlane_completion_t *completion);

// Like memlane_queue_poll(), but makes progress until there is a result.
memlane_status_t memlane_queue_wait(memlane_worker_t *worker,
                                    int64_t timeout_ns,
                                    memlane_completion_t *completion);

// Starts a send from memory of any kind. When it completes, the buffer may be reused, and the
// message will arrive without any further call on this side. Messages from one sender match in
// the order sent.
memlane_status_t memlane_send(memlane_worker_t *worker,
                              memlane_endpoint_t endpoint,
                              uint64_t tag,
                              const void *buffer,
                              size_t length,
                              const memlane_options_t *options,
                              memlane_request_t *request);

// Starts to receive a message from `source` whose tag equals `tag` in the bits of `mask`. A longer
// message fills the buffer, and completes with MEMLANE_ERROR_TRUNCATED and its real length.
memlane_status_t memlane_receive(memlane_worker_t *worker,
                                 memlane_endpoint_t source,
                                 uint64_t tag,
                                 uint64_t mask,
                                 void *buffer,
                                 size_t length,
                                 const memlane_options_t *options,
                                 memlane_request_t *request);

// memlane_receive() and memlane_request_on_complete() in one. `request` may be null; it serves only
// to cancel the receive. Since 1.1.
memlane_status_t memlane_receive_with_callback(memlane_worker_t *worker,
                                               memlane_endpoint_t source,
                                               uint64_t tag,
                                               uint64_t mask,
                                               void *buffer,
                                               size_t length,
                                               const memlane_options_t *options,
                                               memlane_completion_callback_t callback,
                                               void *argument,
                                               memlane_request_t *request);

// Describes the message that such a receive would get now, or returns MEMLANE_EMPTY. Only the
// channel of `options` counts, and `completion` may be null. It makes no progress.
memlane_status_t memlane_probe(memlane_worker_t *worker,
                               memlane_endpoint_t source,
                               uint64_t tag,
                               uint64_t mask,
                               const memlane_options_t *options,
                               memlane_completion_t *completion);

// Like memlane_probe(), but takes the message, so that no receive can match it.
memlane_status_t memlane_claim(memlane_worker_t *worker,
                               memlane_endpoint_t source,
                               uint64_t tag,
                               uint64_t mask,
                               const memlane_options_t *options,
                               memlane_completion_t *completion,
                               memlane_message_t *message);

// The payload in host memory, valid until the message is received or released. If that is still
// with the sender, it returns MEMLANE_EMPTY and a null pointer.
memlane_status_t memlane_message_data(memlane_worker_t *worker,
                                      memlane_message_t message,
                                      const void **data,
                                      size_t *length);

// Starts to receive a claimed or held message. If the call fails, the message is still there.
memlane_status_t memlane_message_receive(memlane_worker_t *worker,
                                         memlane_message_t message,
                                         void *buffer,
                                         size_t length,
                                         const memlane_options_t *options,
                                         memlane_request_t *request);

// Drops a claimed or held message. Its send completes with success.
memlane_status_t memlane_message_release(memlane_worker_t *worker,
                                         memlane_message_t message);

// Sets the handler of the active messages with this `id`; null removes it. Messages that arrive
// while there is none wait for one.
memlane_status_t memlane_active_set_handler(memlane_worker_t *worker,
                                            uint16_t id,
                                            memlane_active_handler_t handler,
                                            void *argument);

// Starts to send an active message. The header is host memory, and is copied at once.
memlane_status_t memlane_active_send(memlane_worker_t *worker,
                                     memlane_endpoint_t endpoint,
                                     uint16_t id,
                                     const void *header,
                                     size_t header_length,
                                     const void *buffer,
                                     size_t length,
                                     const memlane_options_t *options,
                                     memlane_request_t *request);

// In a handler: keeps its message, to read, receive or release it now or later. The `header` and
// `data` that the handler was given are not valid afterwards.
memlane_status_t memlane_active_hold(memlane_worker_t *worker, memlane_message_t *message);

// Allocates registered memory. Peers on this node map host memory, so that their puts, gets and
// atomics are plain loads and stores, and a large send from it is one copy. It starts zeroed if
// it is host memory.
//
// The kind "nic" is a little zeroed memory on a NIC, for 64-bit atomics. It is no
// buffer for other calls, and the CPU may only load and store aligned words of it.
memlane_status_t memlane_mem_alloc(memlane_worker_t *worker,
                                   size_t length,
                                   const memlane_alloc_params_t *params,
                                   void **address,
                                   memlane_mem_t *mem);

// Opens writable memory of any kind to the holders of its key. It must stay valid until its
// release completes, and peers may change it at any time until then.
memlane_status_t memlane_mem_register(memlane_worker_t *worker,
                                      void *address,
                                      size_t length,
                                      memlane_mem_t *mem);

// Registers memory that peers may use only as the MEMLANE_ACCESS_* flags say, through
// memlane_key_from_mem(); it has no packed key. It need be writable only if something writes to
// it. Only operations that name the handle in their options hold up its release.
memlane_status_t memlane_mem_register_restricted(memlane_worker_t *worker,
                                                 void *address,
                                                 size_t length,
                                                 uint64_t flags,
                                                 memlane_mem_t *mem);

// Ends a memory handle, and frees its memory if memlane_mem_alloc() made it. Later accesses
// fail. The request completes when no peer can touch the memory any more. It does not wait for a
// receive that has not matched: cancel those first. It needs the progress of the other workers that
// have operations which name the handle, or that have packed its key or allocated it on a NIC. It
// does not wait for their other operations, or for one that another thread is only now starting.
memlane_status_t memlane_mem_release(memlane_worker_t *worker,
                                     memlane_mem_t mem,
                                     memlane_request_t *request);

// Writes the handle's remote key, to be handed to peers. `*length` holds the room in `bytes`, and
// then the key's length. A null `bytes` only asks for that; too little room gives
// MEMLANE_ERROR_TRUNCATED.
memlane_status_t memlane_key_pack(memlane_worker_t *worker,
                                  memlane_mem_t mem,
                                  void *bytes,
                                  size_t *length);

// Checks and opens a key that the endpoint's peer packed, or another worker of that peer's context. In
// that case, unless the memory is mapped here, every operation needs the peer's progress. Padding
// after it is ignored.
memlane_status_t memlane_key_unpack(memlane_worker_t *worker,
                                    memlane_endpoint_t endpoint,
                                    const void *bytes,
                                    size_t length,
                                    memlane_key_t *key);

// Makes a key from the value of the peer's memlane_mem_t, for interfaces whose keys have 64 bits.
// Only the peer checks ranges then, and every operation needs its progress.
memlane_status_t memlane_key_from_mem(memlane_worker_t *worker,
                                      memlane_endpoint_t endpoint,
                                      memlane_mem_t peer_mem,
                                      memlane_key_t *key);

// Describes a key.
memlane_status_t memlane_key_query(memlane_worker_t *worker,
                                   memlane_key_t key,
                                   memlane_key_info_t *info);

// Ends a key. Operations that were started with it go on.
memlane_status_t memlane_key_release(memlane_worker_t *worker, memlane_key_t key);

// Starts to write the buffer at `address` in the peer's process. When it completes, the buffer
// may be reused; a flush tells that the bytes are there, or that they were refused.
//
// One-sided operations are unordered until a fence or flush. They need the peer's progress,
// unless its memory is mapped here or the lane is one-sided.
memlane_status_t memlane_put(memlane_worker_t *worker,
                             memlane_key_t key,
                             uint64_t address,
                             const void *buffer,
                             size_t length,
                             const memlane_options_t *options,
                             memlane_request_t *request);

// A put, then an atomic that the same peer sees only after the put's bytes. Once a put to that
// peer has failed, signals are skipped until a flush has reported it.
memlane_status_t memlane_put_signal(memlane_worker_t *worker,
                                    memlane_key_t key,
                                    uint64_t address,
                                    const void *buffer,
                                    size_t length,
                                    memlane_key_t signal_key,
                                    uint64_t signal_address,
                                    const memlane_atomic_t *atomic,
                                    const memlane_options_t *options,
                                    memlane_request_t *request);

// Starts to fill the buffer from `address` in the peer's process.
memlane_status_t memlane_get(memlane_worker_t *worker,
                             memlane_key_t key,
                             uint64_t address,
                             void *buffer,
                             size_t length,
                             const memlane_options_t *options,
                             memlane_request_t *request);

// Starts an atomic. Like a put, it is known to be applied only after a flush.
memlane_status_t memlane_atomic(memlane_worker_t *worker,
                                memlane_key_t key,
                                uint64_t address,
                                const memlane_atomic_t *atomic,
                                memlane_request_t *request);

// Starts an atomic whose completion holds the old value.
memlane_status_t memlane_fetch_atomic(memlane_worker_t *worker,
                                      memlane_key_t key,
                                      uint64_t address,
                                      const memlane_atomic_t *atomic,
                                      memlane_request_t *request);

// Makes later puts, gets and atomics on this peer take effect after all earlier ones.
memlane_status_t memlane_fence(memlane_worker_t *worker, memlane_endpoint_t endpoint);

// Completes when all earlier puts, gets and atomics on this peer have taken effect. It fails if a
// put or atomic since the last flush did.
memlane_status_t memlane_flush(memlane_worker_t *worker,
                               memlane_endpoint_t endpoint,
                               memlane_request_t *request);

// Flushes every endpoint, waits for all of them, and returns the first failure. It keeps other
// threads out of the worker meanwhile.
memlane_status_t memlane_flush_all(memlane_worker_t *worker);

// Finds out what memory a range lies in. The pointer is not followed.
memlane_status_t memlane_pointer_query(memlane_context_t *context,
                                       const void *address,
                                       size_t length,
                                       memlane_pointer_info_t *info);

// Allocates memory, whose first byte is `*address`. It starts zeroed if it is host memory.
memlane_status_t memlane_allocation_create(memlane_context_t *context,
                                           size_t length,
                                           const memlane_alloc_params_t *params,
                                           void **address,
                                           memlane_allocation_t **allocation);

// Copies host memory in at `offset`, and waits until it is there.
memlane_status_t memlane_allocation_write(memlane_allocation_t *allocation,
                                          size_t offset,
                                          const void *bytes,
                                          size_t length);

// Copies from `offset` into host memory.
memlane_status_t memlane_allocation_read(memlane_allocation_t *allocation,
                                         size_t offset,
                                         void *bytes,
                                         size_t length);

// Frees the memory, which no operation or memory handle may be using.
memlane_status_t memlane_allocation_destroy(memlane_allocation_t *allocation);

// Forms a group of `size` ranks. `allgather` is called twice, and only during this call.
memlane_status_t memlane_group_create(memlane_context_t *context,
                                      int rank,
                                      int size,
                                      memlane_allgather_t allgather,
                                      void *argument,
                                      const memlane_group_params_t *params,
                                      memlane_group_t **group);

// Ends the handle. It does not wait for other ranks, and the group's halo plans keep working.
memlane_status_t memlane_group_destroy(memlane_group_t *group);

// Replaces each of `count` values in host memory by its reduction over all ranks. The order of the
// operations depends only on the group's size, so every rank and every run gets the same bits.
memlane_status_t memlane_group_allreduce(memlane_group_t *group,
                                         void *values,
                                         size_t count,
                                         memlane_type_t value_type,
                                         memlane_reduce_op_t op);

// Returns once every rank has called it.
memlane_status_t memlane_group_barrier(memlane_group_t *group);

// Makes a plan. `sends` and `receives` list the segments of the two buffers in order. Either may be
// empty, and may name a rank several times or name this one: a rank's n-th segment for another is
// the other's n-th from it. Every rank calls this, but it waits only for the ranks that it lists.
memlane_status_t memlane_halo_create(memlane_group_t *group,
                                     const memlane_halo_segment_t *sends,
                                     size_t send_count,
                                     const memlane_halo_segment_t *receives,
                                     size_t receive_count,
                                     const memlane_halo_params_t *params,
                                     memlane_halo_t **halo);

// Waits for the stream, and frees the plan and its buffers. A stream that has waited two seconds for
// a round that a neighbour has not begun is released without the data.
memlane_status_t memlane_halo_destroy(memlane_halo_t *halo);

// The buffer to pack for the next round: the segments in order, without gaps. It takes turns
// between two addresses. If the items do not fit, the buffers grow and move. That waits for the
// stream and for the neighbours, which grow in the same round, and it ends the last round's
// received data.
memlane_status_t memlane_halo_send_buffer(memlane_halo_t *halo,
                                          size_t item_size,
                                          void **buffer);

// Starts a round after the work that is in `stream`, and ends the last round's received data.
// `stream` is a CUstream or hipStream_t; null is the default stream. A host plan ignores it. This
// call and memlane_halo_wait() refuse a stream that is capturing a graph.
memlane_status_t memlane_halo_start(memlane_halo_t *halo, size_t item_size, void *stream);

// Ends the round. Work that is put into `stream` afterwards sees the received data.
memlane_status_t memlane_halo_wait(memlane_halo_t *halo, void *stream);

// What the last round received: the segments in order, without gaps. It takes turns between at most
// two addresses. A plan with MEMLANE_HALO_IN_PLACE has no such buffer.
memlane_status_t memlane_halo_receive_buffer(memlane_halo_t *halo, const void **buffer);

// One segment of what the last round received, by its place in `receives`.
memlane_status_t memlane_halo_received(memlane_halo_t *halo,
                                       size_t segment,
                                       const void **data);

// Whether the plan has failed, without waiting. A failure releases the stream, which then runs on
// with wrong data: so ask after synchronising the stream, before trusting its results.
memlane_status_t memlane_halo_check(memlane_halo_t *halo);

// Waits until the stream has run all that the plan has put into it, and then checks.
memlane_status_t memlane_halo_synchronize(memlane_halo_t *halo);

// Visits the route to each neighbour. `visit_blocking` may be null; it is told why the host waits
// in each round, unless only the stream does. That is certain once the first round has started.
memlane_status_t memlane_halo_routes(memlane_halo_t *halo,
                                     void (*visit)(const memlane_halo_route_t *route,
                                                   void *argument),
                                     void (*visit_blocking)(const char *reason, void *argument),
                                     void *argument);

// Visits every plugin that was found.
memlane_status_t memlane_context_plugins(memlane_context_t *context,
                                         void (*visit)(const memlane_plugin_report_t *plugin,
                                                       void *argument),
                                         void *argument);

// Visits what a loaded plugin says about itself. Keys may repeat.
memlane_status_t memlane_context_plugin_facts(memlane_context_t *context,
                                              const char *plugin,
                                              void (*visit)(const char *key,
                                                            const char *value,
                                                            void *argument),
                                              void *argument);

// Visits every setting.
memlane_status_t memlane_context_settings(memlane_context_t *context,
                                          void (*visit)(const memlane_setting_info_t *setting,
                                                        void *argument),
                                          void *argument);

// Visits the kinds of memory that the loaded plugins know, "host" first.
memlane_status_t memlane_context_memory_kinds(memlane_context_t *context,
                                              void (*visit)(const char *kind, void *argument),
                                              void *argument);

// Visits the devices on which `kind` can be allocated. This starts their driver.
memlane_status_t memlane_context_devices(memlane_context_t *context,
                                         const char *kind,
                                         void (*visit)(const memlane_device_info_t *device,
                                                       void *argument),
                                         void *argument);

// Visits the counters of the plugins and of all workers. A worker adds its counts every few
// milliseconds of progress, and when it ends.
memlane_status_t memlane_context_counters(memlane_context_t *context,
                                          memlane_counter_visitor_t visit,
                                          void *argument);

// Visits the counters of the worker's context, with everything that the worker has counted so far.
memlane_status_t memlane_worker_counters(memlane_worker_t *worker,
                                         memlane_counter_visitor_t visit,
                                         void *argument);

// Visits the worker's transports.
memlane_status_t memlane_worker_lanes(memlane_worker_t *worker,
                                      void (*visit)(const memlane_lane_info_t *lane,
                                                    void *argument),
                                      void *argument);

// Visits the routes to a peer, by kind and then by size. `visit_note` may be null; it is told why
// other lanes and methods are not used. This connects.
memlane_status_t memlane_endpoint_routes(memlane_worker_t *worker,
                                         memlane_endpoint_t endpoint,
                                         void (*visit)(const memlane_route_info_t *route,
                                                       void *argument),
                                         void (*visit_note)(const char *note, void *argument),
                                         void *argument);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* MEMLANE_H */
