/* A stand-in for libxpmem.so.0 that needs no kernel module. It can attach only what the owner has
 * mapped from a memfd named `xpmem-double`, and leaves the rest of a range as a hole. As with the
 * module, touching a hole raises SIGBUS, and so does memory that the owner has given up, which here
 * means that it has truncated the file. It aborts on misuse. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
#include <xpmem.h>

#define REQUIRE(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "xpmem: the caller broke `%s`\n", #condition), abort()))

static struct {
  void *start;
  size_t size;
  xpmem_apid_t permit;
} attached[1024];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic int64_t serial;

/* As in the module, an id holds the owner's process id and a serial number. */
xpmem_segid_t xpmem_make(void *start, size_t size, int type, void *mode) {
  REQUIRE(!start && size == XPMEM_MAXADDR_SIZE && type == XPMEM_PERMIT_MODE && mode == (void *)0600);
  return ++serial << 32 | getpid();
}

int xpmem_remove(xpmem_segid_t segment) { return (int32_t)segment == getpid() ? 0 : -1; }

xpmem_apid_t xpmem_get(xpmem_segid_t segment, int flags, int type, void *mode) {
  REQUIRE(flags == XPMEM_RDWR && type == XPMEM_PERMIT_MODE && !mode && (int32_t)segment != getpid());
  return ++serial << 32 | (int32_t)segment;
}

int xpmem_release(xpmem_apid_t permit) {
  REQUIRE(permit > 0);
  pthread_mutex_lock(&lock);
  for (int i = 0; i < 1024; i++) REQUIRE(!attached[i].start || attached[i].permit != permit);
  pthread_mutex_unlock(&lock);
  return 0;
}

void *xpmem_attach(struct xpmem_addr address, size_t size, void *wish) {
  REQUIRE(!wish && address.apid > 0 && address.offset % 4096 == 0 && size > 0);
  char path[96], line[512];
  snprintf(path, sizeof path, "/proc/%d/maps", (int32_t)address.apid);
  FILE *maps = fopen(path, "re");
  if (!maps) return errno = ENOENT, MAP_FAILED;
  int hole = memfd_create("hole", MFD_CLOEXEC);
  char *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, hole, 0);
  close(hole);
  uintptr_t first = address.offset, last = first + size, from, to;
  int number;
  while (start != MAP_FAILED && fgets(line, sizeof line, maps)) {
    /* The name ends in the owner's descriptor of the file. */
    char *name = strstr(line, "/memfd:xpmem-double-");
    if (!name || sscanf(line, "%lx-%lx", &from, &to) != 2 || to <= first || from >= last) continue;
    REQUIRE(sscanf(name, "/memfd:xpmem-double-%d", &number) == 1);
    snprintf(path, sizeof path, "/proc/%d/fd/%d", (int32_t)address.apid, number);
    int file = open(path, O_RDWR | O_CLOEXEC);
    uintptr_t low = from > first ? from : first, high = to < last ? to : last;
    if (file >= 0) mmap(start + (low - first), high - low, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, low - from);
    close(file);
  }
  fclose(maps);
  pthread_mutex_lock(&lock);
  int place = 0;
  while (attached[place].start) REQUIRE(++place < 1024);
  attached[place].start = start, attached[place].size = size, attached[place].permit = address.apid;
  pthread_mutex_unlock(&lock);
  return start;
}

static int is_shared(void *start) {
  char line[512], access[5] = "";
  uintptr_t from = 0, to = 0;
  FILE *maps = fopen("/proc/self/maps", "re");
  while (to <= (uintptr_t)start && fgets(line, sizeof line, maps)) sscanf(line, "%lx-%lx %4s", &from, &to, access);
  fclose(maps);
  return from <= (uintptr_t)start && access[3] == 's';
}

int xpmem_detach(void *start) {
  pthread_mutex_lock(&lock);
  int place = 0;
  while (attached[place].start != start) REQUIRE(++place < 1024);
  /* The module kills a process that has unmapped an attachment, or mapped over it. */
  REQUIRE(is_shared(start));
  munmap(start, attached[place].size);
  attached[place].start = NULL;
  pthread_mutex_unlock(&lock);
  return 0;
}
