/* Posted writes. A NIC acknowledges a write, and answers an atomic, once it has handed the bytes to
 * PCIe. When a test asks for it, they get no further until something pushes them: a read or a
 * received message on the same device and on the same way, which is to the host or to a GPU. */
#include "nic.h"

struct posted {
    TAILQ_ENTRY(posted) link;
    const struct device *device;
    uint8_t *place;
    size_t length;
    uint8_t bytes[];
};

static TAILQ_HEAD(, posted) writes = TAILQ_HEAD_INITIALIZER(writes);
static bool holding;
static uintptr_t gpu_base, gpu_length;

static bool on_gpu(const void *place) { return (uintptr_t)place - gpu_base < gpu_length; }

void post_write(const struct device *device, void *place, const void *bytes, size_t length) {
    if (!holding) {
        memcpy(place, bytes, length);
        return;
    }
    struct posted *write = zeroes(sizeof *write + length);
    *write = (struct posted){.device = device, .place = place, .length = length};
    memcpy(write->bytes, bytes, length);
    TAILQ_INSERT_TAIL(&writes, write, link);
}

static void land(struct posted *write) {
    memcpy(write->place, write->bytes, write->length);
    TAILQ_REMOVE(&writes, write, link);
    free(write);
}

void push_writes(const struct device *device, const void *place) {
    for (struct posted *write = TAILQ_FIRST(&writes), *next; write; write = next) {
        next = TAILQ_NEXT(write, link);
        if (write->device == device && on_gpu(write->place) == on_gpu(place))
            land(write);
    }
}

void land_writes(const struct region *region) {
    for (struct posted *write = TAILQ_FIRST(&writes), *next; write; write = next) {
        next = TAILQ_NEXT(write, link);
        if ((uintptr_t)write->place - (uintptr_t)region->bytes < region->ibv.length)
            land(write);
    }
}

EXPORT void mlx5_model_hold_writes(const void *gpu, size_t length) {
    LOCKED;
    holding = true, gpu_base = (uintptr_t)gpu, gpu_length = length;
}
