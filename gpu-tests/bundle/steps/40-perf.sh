# Memlane between two processes, as JSON lines, and after each row UCX's figures for the same.
# The bundle's UCX has CUDA but not ROCm.
perftest=$BUNDLE/ucx/bin/ucx_perftest
[ "$VENDOR" = cuda ] || perftest=$(command -v ucx_perftest || true)
export UCX_NET_DEVICES=lo
sizes="8 65536 1048576 16777216" count=320 port=18720

measure() {
    memlane perf --pair --json -n $count "$@"
}
ucx() {
    [ -n "$perftest" ] || { echo "# UCX: ucx_perftest is not installed"; return; }
    port=$((port + 1))
    timeout 30 "$perftest" -p $port "$@" >/dev/null 2>&1 &
    listening=$(printf ':%04X 00000000:0000 0A' $port)
    while ! grep -q "$listening" /proc/net/tcp && kill -0 $! 2>/dev/null; do sleep 0.05; done
    if figures=$(timeout 30 "$perftest" 127.0.0.1 -p $port -n $count -w 32 -f -v "$@" 2>&1); then
        echo "$figures" | tail -n 1 | awk -F, '{ printf "# UCX: %s us, %.3f GB/s\n", $4, $6 * 1048576 / 1e9 }'
    else
        echo "# UCX failed: $(echo "$figures" | tail -n 1)"
        kill $! 2>/dev/null || true
    fi
    wait
}

for kinds in "$VENDOR" "host,$VENDOR" "$VENDOR,host" "$VENDOR-pinned,$VENDOR" "$VENDOR,$VENDOR-pinned"; do
    for test in tag_lat tag_bw; do
        echo "# $test $kinds"
        for size in $sizes; do
            measure -t $test -m "$kinds" -s "$size"
            # It has no pinned kind, so those rows are beside its ordinary host memory.
            ucx -t $test -m "$(echo "$kinds" | sed "s/$VENDOR-pinned/host/")" -s "$size"
        done
    done
done

echo "# host memory without and with the plugin"
for plugins in "^$VENDOR" all "^$VENDOR" all; do
    MEMLANE_PLUGINS=$plugins memlane perf --pair --json -t tag_lat -s 8 -n 200000
done

for limit in 0 64KiB; do
    echo "# eager up to $limit"
    (export MEMLANE_EAGER_LIMIT=$limit && measure -t tag_lat -m "$VENDOR" -s 8,1k,8k)
done

echo "# copies that end with an event, not a word"
completion=MEMLANE_$(echo "$VENDOR" | tr a-z A-Z)_COMPLETION
for test in tag_lat tag_bw; do
    (export "$completion=event" && measure -t $test -m "$VENDOR" -s 8,64k,1M)
done

for piece in 128KiB 512KiB 2MiB; do
    echo "# staged through the host in pieces of $piece"
    MEMLANE_TRANSPORTS="^${VENDOR}_ipc" MEMLANE_STAGING_SIZE=$piece \
        memlane perf --pair --json -t tag_bw -m "$VENDOR" -s 1M,16M -n 64
done
