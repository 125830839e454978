/* Wraps the C template's transport and the example's memory, and breaks the one rule that the
 * setting `fault` names. With `none` it is sound, and its sends are pending, unlike the template's. */
#define _GNU_SOURCE
#include <memlane_plugin.h>
#undef MEMLANE_PLUGIN_EXPORT
#define MEMLANE_PLUGIN_EXPORT(name, version, lines, table) const void *const name##_wrapped = &table
#include "../../src/plugin/templates/c/skeleton.c"
#define fail vault_fail
#include "../../../../examples/plugins/vault.c"

static const char *fault;
static int has(const char *name) { return !strcmp(fault, name); }

/* A check has one transport in each process. */
static const memlane_plugin_event_table_t *events;
static void *context;
static memlane_plugin_token_t owed[1 << 16];
static size_t owed_count, arrived, held_length;
static uint8_t held[MAX_MESSAGE];

static void on_message(void *host, memlane_plugin_cookie_t cookie, const uint8_t *data, size_t length) {
  if (++arrived == 1000) {
    memcpy(held, data, held_length = length);
    if (has("drop") || has("reorder")) return;
    if (has("corrupt")) held[length / 2] ^= 1, data = held;
    if (has("repeat")) events->message(host, cookie, data, length);
  }
  events->message(host, cookie, data, length);
  if (arrived == 1001 && has("reorder")) events->message(host, cookie, held, held_length);
}

static void on_failed(void *host, memlane_plugin_cookie_t cookie, status_t status, const char *cause) {
  for (int times = has("deaf") ? 0 : has("fail_twice") ? 2 : 1; times--;) events->failed(host, cookie, status, cause);
}

static int32_t complete_owed(void) {
  int32_t count = owed_count;
  for (size_t i = 0; i < owed_count && !has("never_complete"); i++)
    for (int times = has("complete_twice") ? 2 : 1; times--;) events->completed(context, owed[i], 0, 0, NULL);
  owed_count = 0;
  return count;
}

static int32_t faulty_progress(void *self, uint32_t flags, const memlane_plugin_event_table_t *table, void *host) {
  events = table, context = host;
  memlane_plugin_event_table_t wrapped = *table;
  wrapped.message = on_message, wrapped.failed = on_failed;
  return complete_owed() + transport_progress(self, flags, &wrapped, host);
}

static status_t faulty_send(void *self, memlane_plugin_connection_t connection, const memlane_plugin_iovec_t *pieces,
                            size_t count, uint32_t flags, memlane_plugin_token_t token) {
  if (has("reenter") && events) complete_owed();
  if (has("crash") && arrived) abort();
  status_t status = transport_send(self, connection, pieces, count, has("any_flag") ? 0 : flags, token);
  while (status == MEMLANE_PLUGIN_BUSY && has("block")) pause();
  if (status != MEMLANE_PLUGIN_OK || !token) return status;
  owed[owed_count++] = token;
  return MEMLANE_PLUGIN_PENDING;
}

static status_t faulty_arm(void *self) { return owed_count ? MEMLANE_PLUGIN_BUSY : transport_arm(self); }

static int32_t faulty_wakeup_fd(void *self) {
  return has("false_wakeup") ? epoll_create1(EPOLL_CLOEXEC) : transport_wakeup_fd(self);
}

static status_t faulty_open(void *instance, uint32_t index, void **self, memlane_plugin_transport_info_t *info) {
  status_t status = transport_open(instance, index, self, info);
  if (info->size >= sizeof *info || has("overrun")) {
    strcpy((char *)info->lane.text, "faulty");
    if (has("false_size")) info->max_message *= 2;
    if (has("false_atomics")) info->atomics64 = 1;
  }
  return status;
}

static status_t pretend_register(void *self, const memlane_plugin_region_t *region, uint32_t access, uint64_t *id,
                                 uint8_t *key, size_t *length) {
  (void)self, (void)region, (void)access;
  *id = *key = *length = 1;
  return MEMLANE_PLUGIN_OK;
}

static void pretend_deregister(void *self, uint64_t id) { (void)self, (void)id; }

static status_t pretend_put(void *self, memlane_plugin_connection_t to, const memlane_plugin_transfer_params_t *params) {
  (void)self, (void)to, (void)params;
  return MEMLANE_PLUGIN_OK;
}

static status_t faulty_classify(void *host, uint64_t address, uint64_t length, memlane_plugin_allocation_t *found) {
  status_t status = classify(host, address, length, found);
  if (has("address_identity")) found->identity = found->base;
  return has("claims_host") ? MEMLANE_PLUGIN_OK : status;
}

static status_t faulty_copy(void *host, const memlane_plugin_copy_params_t *params) {
  memlane_plugin_copy_params_t changed = *params;
  changed.size = sizeof changed;
  if (has("short_copy") && changed.width == 13) changed.width--;
  changed.rows = 0;
  return copy(host, &changed);
}

static status_t faulty_copier_info(void *host, memlane_plugin_copier_info_t *info) {
  status_t status = copier_info(host, info);
  if (has("false_rows")) info->flags |= MEMLANE_PLUGIN_COPIER_ROWS;
  return status;
}

/* Sharing whose import is new memory, not the exporter's. */
static status_t sharing_info(void *host, memlane_plugin_sharing_info_t *info) { return (void)host, (void)info, 0; }

static status_t pretend_export(void *host, const memlane_plugin_region_t *region, uint64_t *id, uint8_t *handle, size_t *length) {
  return pretend_register(host, region, 0, id, handle, length);
}

static status_t pretend_import(void *host, const uint8_t *handle, size_t length, const memlane_plugin_region_t *near,
                               memlane_plugin_region_t *mapped) {
  (void)handle, (void)length;
  *mapped = *near;
  return allocate(host, 0, 0, near->length, &mapped->base);
}

static void close_import(void *host, const memlane_plugin_region_t *mapped) { release(host, mapped); }

static const memlane_plugin_sharing_table_t sharing = {
    .size = sizeof sharing, .info = sharing_info, .export_region = pretend_export,
    .import_region = pretend_import, .close_import = close_import};

const memlane_plugin_table_t *faulty_entry(void) {
  static memlane_plugin_transport_table_t transport;
  static memlane_plugin_memory_table_t faulty_memory;
  static memlane_plugin_copier_table_t faulty_copier;
  static memlane_plugin_table_t faulty;
  /* The tables are read before any setting can be asked for. */
  fault = getenv("MEMLANE_FAULTY_FAULT") ? getenv("MEMLANE_FAULTY_FAULT") : "none";
  transport = transport_table, faulty_memory = memory, faulty_copier = copier, faulty = plugin_table;
  transport.open = faulty_open, transport.send = faulty_send, transport.progress = faulty_progress;
  transport.arm = faulty_arm, transport.wakeup_fd = faulty_wakeup_fd;
  if (has("false_put"))
    transport.register_memory = pretend_register, transport.deregister_memory = pretend_deregister, transport.put = pretend_put;
  faulty_memory.classify = faulty_classify;
  faulty_copier.copy = faulty_copy, faulty_copier.info = faulty_copier_info;
  faulty.transport = &transport, faulty.memory = &faulty_memory, faulty.copier = &faulty_copier;
  if (has("false_sharing")) faulty.sharing = &sharing;
  return &faulty;
}

MEMLANE_PLUGIN_MANIFEST("name=faulty\nversion=1\nabi=1.0\nentry=faulty_entry\nlane=faulty\nlane=vault_copy\ntable=memory\n"
                        "setting=bandwidth size 2GiB As in the template\nsetting=fault text none The rule to break\n");
