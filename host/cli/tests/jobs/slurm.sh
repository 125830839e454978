#!/bin/bash
# Starts Slurm on two nodes, and runs its arguments on the first. Run it in new namespaces of every kind: it
# lays $SLURM_RIG over the system's folders. The second node lacks the GPU driver in $DRIVER.
set -eu
for folder in usr etc; do mount -t overlay overlay -o "lowerdir=$SLURM_RIG/$folder:/$folder" /$folder; done
mount -t tmpfs tmpfs /run
printf '127.0.0.1 localhost\n10.1.0.10 node0\n10.1.0.11 node1\n' >/run/hosts
mount --bind /run/hosts /etc/hosts
export SLURM_CONF=/run/slurm.conf
cat >$SLURM_CONF <<END
ClusterName=test
SlurmctldHost=node0
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool-%n
SlurmdPidFile=/run/%n.pid
SlurmdParameters=config_overrides
TmpFS=/dev/shm
MailProg=/bin/true
ReturnToService=2
NodeName=node[0-1] CPUs=1
PartitionName=all Nodes=ALL Default=YES
END
mkdir /run/state /run/spool-node0 /run/spool-node1

ip netns add node0
ip netns add node1
ip link add net0 netns node0 type veth peer name net0 netns node1
for node in 0 1; do
    ip -n node$node address add 10.1.0.1$node/24 dev net0
    ip -n node$node link set net0 up
    ip -n node$node link set lo up
    # Memlane knows a node by this.
    cat /proc/sys/kernel/random/uuid >/run/boot-node$node
done
for node in node0 node1; do
    until ip -n $node link show net0 | grep -q 'state UP'; do sleep 0.05; done
done
on() {
    nsenter --net="/run/netns/$1" unshare --uts --ipc --mount sh -ec '
        hostname "$0"
        mount --bind "/run/boot-$0" /proc/sys/kernel/random/boot_id
        mount -t tmpfs tmpfs /dev/shm
        [ "$0" = node0 ] || mount -t tmpfs tmpfs "$DRIVER"
        exec "$@"' "$@"
}

on node0 /usr/sbin/slurmctld -D &>/run/controller.log &
until on node0 scontrol ping 2>/dev/null | grep -q UP; do sleep 0.1; done
for node in node0 node1; do on $node /usr/sbin/slurmd -D &>/run/$node.log & done
until [ "$(on node0 sinfo --noheader --states=idle --format=%D)" = 2 ]; do sleep 0.1; done
on node0 "$@" || { tail -n 20 /run/*.log; exit 1; }
