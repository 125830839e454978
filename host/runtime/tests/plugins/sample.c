/* A plugin that does nothing, and that macros break in the ways that real plugins break.
 *   NAME, ABI, LINES   its manifest
 *   ON_LOAD, ON_OPEN, ON_PROBE, ON_CLOSE   statements to run there
 *   VENDOR             a library to start when probed
 *   TABLE              more entries of its table
 *   SIZE               the size that its table claims
 *   LOG                a file that gets a line for each probe */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <memlane_plugin.h>

#ifndef ABI
#define ABI "1.0"
#endif
#ifndef LINES
#define LINES ""
#endif
#ifndef SIZE
#define SIZE sizeof(memlane_plugin_table_t)
#endif
#ifndef TABLE
#define TABLE
#endif

/* For faults that signal other processes, which outside a trial would hit whoever runs the tests. */
static inline void only_in_trial(void) {
  if (strcmp(program_invocation_name, "memlane-trial")) abort();
}

#ifdef ON_LOAD
__attribute__((constructor)) static void on_load(void) { ON_LOAD; }
#endif

static memlane_plugin_status_t open_sample(const memlane_plugin_host_table_t *host, void **instance) {
  *instance = (void *)host;
#ifdef ON_OPEN
  ON_OPEN;
#endif
  return MEMLANE_PLUGIN_OK;
}

static void close_sample(void *instance) {
  (void)instance;
#ifdef ON_CLOSE
  ON_CLOSE;
#endif
}

static memlane_plugin_status_t probe(void *instance) {
  const memlane_plugin_host_table_t *host = instance;
  (void)host;
#ifdef LOG
  FILE *log = fopen(LOG, "a");
  fputs("probed\n", log);
  fclose(log);
#endif
#ifdef ON_PROBE
  ON_PROBE;
#endif
#ifdef VENDOR
  return ((int (*)(void))dlsym(dlopen(VENDOR, RTLD_NOW), "vendor_start"))();
#endif
  return MEMLANE_PLUGIN_OK;
}

static void describe(void *instance, void *sink, void (*emit)(void *, const char *, const char *)) {
  const memlane_plugin_host_table_t *host = instance;
  emit(sink, "net_device", "sample0");
  emit(sink, "level", host->setting(host->host, "level"));
  ++*host->counter(host->host, "described");
}

static const struct {
  memlane_plugin_table_t known;
  uintptr_t future[4];
} tables = {{.size = SIZE, .open = open_sample, .close = close_sample, .probe = probe,
             .describe = describe, TABLE}, {1, 2, 3, 4}};

const memlane_plugin_table_t *sample_entry(void) { return &tables.known; }

MEMLANE_PLUGIN_MANIFEST("name=" NAME "\nversion=0.1\nabi=" ABI "\nentry=sample_entry\nlane=" NAME
                        "_lane\nsetting=level size 1k A size\n" LINES);
