# Memlane between two processes, as JSON lines.
measure() {
    echo "# $*"
    memlane perf --pair --json -s 8,64k,1M,16M -n 320 "$@"
}
for kinds in "$VENDOR" "host,$VENDOR" "$VENDOR,host"; do
    measure -t tag_lat -m "$kinds"
    measure -t tag_bw -m "$kinds"
done

echo "# host memory without and with the plugin"
for plugins in "^$VENDOR" all "^$VENDOR" all; do
    MEMLANE_PLUGINS=$plugins memlane perf --pair --json -t tag_lat -s 8 -n 200000
done

echo "# by IPC at every size"
(export MEMLANE_EAGER_LIMIT=0 && measure -t tag_lat -m "$VENDOR")

for piece in 128KiB 512KiB 2MiB; do
    echo "# staged through the host in pieces of $piece"
    MEMLANE_TRANSPORTS="^${VENDOR}_ipc" MEMLANE_STAGING_SIZE=$piece \
        memlane perf --pair --json -t tag_bw -m "$VENDOR" -s 1M,16M -n 64
done
