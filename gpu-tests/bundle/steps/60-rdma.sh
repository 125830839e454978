# The verbs lane on this node's NICs: its tests, then its speed beside the tools that are installed.
# RDMA_PORTS names one port, or two that reach each other, as mlx5_0:1,mlx5_1:1.
active=$(grep -ls ACTIVE /sys/class/infiniband/*/ports/*/state | head -n 1 | awk -F/ '{ print $5 ":" $7 }')
ports=${RDMA_PORTS:-$active}
if [ -z "$ports" ]; then
    echo "skipped: this machine has no active RDMA port"
    exit 0
fi
near=${ports%,*} far=${ports#*,} failed=0
export MEMLANE_TRANSPORTS=verbs MEMLANE_NET_DEVICES=$near
memlane info

TEST_RANK1_MEMLANE_NET_DEVICES=$far TEST_MEMORY=host,allocated \
    lane-suite --ignored --test-threads 1 ::chosen || failed=1
# The others need the soft-RoCE guest's links, or the emulated GPU.
TEST_RDMA_PORTS=$ports rdma-suite --ignored --test-threads 1 one_sided:: registration:: --skip memlock || failed=1
memlane plugin check "$BUNDLE/lib/memlane/libmemlane_verbs.so" || failed=1

# beside PROGRAM ARGUMENTS...: its server, then its client.
beside() {
    command -v "$1" >/dev/null || { echo "# $1 is not installed"; return; }
    echo "# $*"
    timeout 60 "$@" -p 18715 >/dev/null 2>&1 &
    sleep 2
    timeout 60 "$@" -p 18715 127.0.0.1 || echo "# $1 failed"
    wait
}
count=${RDMA_ITERATIONS:-5000}
export UCX_TLS=rc,cuda_copy,rocm_copy UCX_NET_DEVICES=$near
memlane perf --pair --json -t tag_lat -s 8 -n "$count"
beside ib_send_lat -d "${near%:*}" -i "${near#*:}" -s 8 -n "$count"
beside ucx_perftest -t tag_lat -s 8 -n "$count" -f
memlane perf --pair --json -t ucp_put_bw -s 1048576 -n "$count"
beside ib_write_bw -d "${near%:*}" -i "${near#*:}" -s 1048576 -n "$count"
beside ucx_perftest -t ucp_put_bw -s 1048576 -n "$count" -f
for kind in host "$VENDOR"; do
    MEMLANE_TRANSPORTS=verbs$([ "$kind" = host ] || echo ",${kind}_copy") \
        memlane perf --pair --json -t tag_bw -s 1048576 -n "$count" -m "$kind" || failed=1
    beside ucx_perftest -t tag_bw -s 1048576 -n "$count" -m "$kind" -f
done
exit $failed
