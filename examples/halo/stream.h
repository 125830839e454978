/* A GPU stream, or with host memory the calling thread. The vendor's library is opened at run time,
 * so that the example builds without a toolkit. */
#ifndef STREAM_H
#define STREAM_H

#include <stddef.h>

/* The CUstream or hipStream_t; null with host memory. */
extern void *stream;

/* `memory` is "host", "cuda" or "rocm". Ranks on a node take the devices in turn. */
void stream_open(const char *memory, int local_rank);
void *allocate_device(size_t bytes);
void free_device(void *memory);
void *allocate_pinned(size_t bytes);

/* Runs `kernel` in the stream's order. It runs on the CPU, where a real solver has a GPU kernel. */
void stream_launch(void (*kernel)(void *), void *argument);
void stream_copy(void *to, const void *from, size_t bytes);
void stream_synchronize(void);

_Noreturn void die(const char *what, const char *why);

#endif
