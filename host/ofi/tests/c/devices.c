/* Device memory, with and without descriptors. */
#include "device.h"
#include "fabric.h"

enum { REPEATS = 200 };

static struct fid_mr *announce(side_t *side, char *device, size_t length) {
    struct fid_mr *region;
    struct fi_mr_attr attr = {.mr_iov = &(struct iovec){device, length}, .iov_count = 1, .iface = hip ? FI_HMEM_ROCR : FI_HMEM_CUDA};
    attr.access = FI_SEND | FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE;
    OK(fi_mr_regattr(side->domain, &attr, 0, &region) || fi_mr_bind(region, &side->ep->fid, 0) || fi_mr_enable(region));
    return region;
}

CASE(devices_work_unannounced_in_every_kind_of_call) {
    size_t length = 1 << 20;
    open_device(0);
    open_pair((options_t){0});
    char *source = device_pattern(length, 1), *target = device_pattern(length, 2), *old = device_pattern(8, 3);
    OK(RETRIED(fi_tinject(a.ep, source, 100, B, 0)) || fi_trecv(b.ep, target, length, NULL, A, 0, 0, NULL));
    CHECK(success(&b, 0).len == 100 && device_has_pattern(target, 100, 1));
    OK(fi_send(a.ep, source, length, NULL, B, NULL) || fi_recv(b.ep, target, length, NULL, A, NULL));
    success(&b, 0), success(&a, 0);
    CHECK(device_has_pattern(target, length, 1));

    struct fid_mr *region = announce(&b, target, length);
    uint64_t key = fi_mr_key(region), at = (uintptr_t)target;
    char *other = device_pattern(length, 4);
    OK(fi_fetch_atomic(a.ep, other, 1, NULL, old, NULL, B, at, key, FI_UINT64, FI_ATOMIC_WRITE, NULL));
    success(&a, 0);
    CHECK(device_has_pattern(old, 8, 1) && device_has_pattern(target, 8, 4));
    OK(fi_inject_write(a.ep, other, 100, B, at, key));
    while (fi_cntr_read(a.writes) < 1) progress();
    CHECK(device_has_pattern(target, 100, 4));
    OK(fi_write(a.ep, other, length, NULL, B, at, key, NULL));
    success(&a, 0);
    OK(fi_read(a.ep, source, length, NULL, B, at, key, NULL));
    success(&a, 0);
    CHECK(device_has_pattern(source, length, 4));
    OK(fi_close(&region->fid));
}

/* FI_OPT_CUDA_API_PERMITTED, which older headers lack. */
static int permit_cuda(bool is_permitted) { return fi_setopt(&a.ep->fid, FI_OPT_ENDPOINT, 10, &is_permitted, sizeof is_permitted); }

CASE(devices_cannot_do_without_calls_of_cuda) {
    open_device(0);
    open_side(&a, (options_t){0});
    EQUAL(permit_cuda(true), hip ? -FI_EINVAL : 0);
    EQUAL(permit_cuda(false), hip ? -FI_EINVAL : -FI_EOPNOTSUPP);
}

CASE(loads_of_device_memory) {
    uint64_t old;
    open_device(0);
    open_pair((options_t){0});
    char *target = device_pattern(8, 1);
    struct fid_mr *region = announce(&b, target, 8);
    OK(fi_fetch_atomic(a.ep, NULL, 1, NULL, &old, NULL, B, (uintptr_t)target, fi_mr_key(region), FI_UINT64, FI_ATOMIC_READ, NULL));
    success(&a, 0);
    CHECK(has_pattern((char *)&old, 8, 1));
    OK(fi_close(&region->fid));
}

static void repeat(bool with_descriptors) {
    open_device(0);
    open_pair((options_t){0});
    char *source = device_pattern(64, 1), *target = device_pattern(64, 2);
    struct fid_mr *from = with_descriptors ? announce(&a, source, 64) : NULL, *to = with_descriptors ? announce(&b, target, 64) : NULL;
    for (int i = 0; i < REPEATS; i++) {
        OK(fi_tsend(a.ep, source, 64, from ? fi_mr_desc(from) : NULL, B, 0, NULL));
        OK(fi_trecv(b.ep, target, 64, to ? fi_mr_desc(to) : NULL, A, 0, 0, NULL));
        success(&b, 0), success(&a, 0);
    }
    CHECK(device_has_pattern(target, 64, 1));
    if (with_descriptors) OK(fi_close(&from->fid) || fi_close(&to->fid));
}

CASE(repeat_with_descriptors) { repeat(true); }
CASE(repeat_without_descriptors) { repeat(false); }

CASE(no_plugin_means_no_device_regions) {
    struct fid_mr *region;
    open_side(&a, (options_t){0});
    struct fi_mr_attr attr = {.mr_iov = &(struct iovec){a.name, 1}, .iov_count = 1, .iface = FI_HMEM_CUDA};
    EQUAL(fi_mr_regattr(a.domain, &attr, 0, &region), -FI_EOPNOTSUPP);
}

/* Long names take the direct way, and short ones that of a look-up. */
CASE(excluded_plugins_make_device_injections_fail) {
    open_device(0);
    char *source = device_pattern(100, 1);
    for (size_t room = 0; room <= FI_NAME_MAX; room += FI_NAME_MAX) {
        open_pair((options_t){.name_room = room});
        EQUAL(RETRIED(fi_tinject(a.ep, source, 100, B, 0)), -FI_EOPNOTSUPP);
        if (!room) EQUAL(fi_inject_write(a.ep, source, 100, B, 0, 0), -FI_EOPNOTSUPP);
        close_side(&a), close_side(&b);
    }
}
