# The ConnectX features on this node's NIC, with the cases that otherwise run on its model.
# MLX5_PORT names the port; by default it is the first active one.
active=$(grep -ls ACTIVE /sys/class/infiniband/mlx5*/ports/*/state | head -n 1 | awk -F/ '{ print $5 ":" $7 }')
port=${MLX5_PORT:-$active}
if [ -z "$port" ]; then
    echo "skipped: this machine has no active ConnectX port"
    exit 0
fi
export MEMLANE_TRANSPORTS=verbs MEMLANE_NET_DEVICES=$port TEST_MLX5_PORT=$port TEST_MEMORY=host,allocated
failed=0 working=
for feature in direct dc tags memory; do
    echo "# $feature"
    export MEMLANE_VERBS_MLX5=$feature
    said=$(memlane perf --pair --json -t tag_lat -s 8 -n "${RDMA_ITERATIONS:-5000}" 2>&1) || failed=1
    echo "$said"
    case $said in
    *"self-test failed"*) failed=1 && continue ;;
    *"is off on"*) continue ;;
    esac
    working="$working $feature"
    if [ $feature = memory ]; then
        lane-suite --ignored memory_on_the_nic || failed=1
        continue
    fi
    memlane plugin check "$BUNDLE/lib/memlane/libmemlane_verbs.so" || failed=1
    [ $feature != tags ] || mlx5-suite --ignored rendezvous:: || failed=1
    MEMLANE_TAG_OFFLOAD=$([ $feature = tags ] && echo on || echo off) MEMLANE_TAG_OFFLOAD_MIN_SIZE=0 \
        lane-suite --ignored --test-threads 1 ::chosen || failed=1
done
echo "# working:${working:- none}"
# A feature that is off is replaced by the portable path in these.
[ -z "$working" ] || mlx5-suite --ignored --test-threads 1 any_nic:: || failed=1
exit $failed
