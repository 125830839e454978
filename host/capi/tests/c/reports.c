/* The lists. Each visitor counts the entries that it was looking for. */
#include "suite.h"

static bool is(const char *text, const char *expected) { return strcmp(text, expected) == 0; }

static void on_plugin(const memlane_plugin_report_t *plugin, void *count) {
    *(int *)count += is(plugin->name, lane) && is(plugin->state, "loaded") && strstr(plugin->path, "/lib/memlane/") &&
                     strstr(plugin->lanes, lane) && is(plugin->version, memlane_version());
}

static void on_fact(const char *key, const char *value, void *count) { *(int *)count += is(key, "net_device") && is(value, "lo"); }

static void on_setting(const memlane_setting_info_t *setting, void *count) {
    *(int *)count += is(setting->variable, "MEMLANE_EAGER_LIMIT") && is(setting->value, "4k") &&
                     is(setting->default_value, "auto") && is(setting->source, "api");
}

static void on_kind(const char *name, void *count) { *(int *)count += is(name, kind); }

static void on_device(const memlane_device_info_t *device, void *count) {
    *(int *)count += strstr(device->name, "Emulated") && device->index == 1;
}

static void on_counter(const char *name, uint64_t value, void *count) {
    *(int *)count += is(name, "sent.eager.messages") && value > 0;
}

static void on_lane(const memlane_lane_info_t *info, void *count) { *(int *)count += is(info->name, lane) && info->bytes_per_s > 0; }

static void on_route(const memlane_route_info_t *route, void *count) {
    *(int *)count += is(route->kind, kind) && is(route->protocol, "eager") && route->max_size == 4096 && strstr(route->lanes, lane);
}

static void on_note(const char *note, void *count) { CHECK(*note && count); }

#define FINDS(expected, call) (count = 0, OK(call), CHECK(count == (expected)))

void test_reports(void) {
    int count;
    FINDS(1, memlane_context_plugins(context, on_plugin, &count));
    FINDS(is(lane, "tcp"), memlane_context_plugin_facts(context, lane, on_fact, &count));
    FINDS(1, memlane_context_settings(context, on_setting, &count));
    FINDS(1, memlane_context_memory_kinds(context, on_kind, &count));
    FINDS(!is(kind, "host"), memlane_context_devices(context, kind, on_device, &count));
    FINDS(1, memlane_worker_counters(worker, on_counter, &count));
    FINDS(1, memlane_context_counters(context, on_counter, &count));
    FINDS(1, memlane_worker_lanes(worker, on_lane, &count));
    FINDS(1, memlane_endpoint_routes(worker, peer, on_route, on_note, &count));
    FAILS(memlane_context_plugins(context, NULL, NULL), INVALID_ARGUMENT, "`visit` is null");
}
