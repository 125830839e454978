# Memlane between two processes, as JSON lines.
measure() {
    echo "# $*"
    for size in 8 65536 1048576 16777216; do
        memlane perf --pair --json -s $size -n 400 -w 40 "$@"
    done
}
for kinds in "$VENDOR" "host,$VENDOR" "$VENDOR,host"; do
    measure -t tag_lat -m "$kinds"
    measure -t tag_bw -m "$kinds"
done

echo "# host memory without and with the plugin"
for plugins in "^$VENDOR" all "^$VENDOR" all; do
    MEMLANE_PLUGINS=$plugins memlane perf --pair --json -t tag_lat -s 8 -n 200000
done

echo "# staged through the host"
export MEMLANE_TRANSPORTS="^${VENDOR}_ipc"
measure -t tag_bw -m "$VENDOR"
