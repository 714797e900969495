#!/bin/bash
# Process 1 of new namespaces, started in a scratch folder. Its arguments are the version 1 cgroup hierarchies to mount.
# What the servers write to the system's folders stays in memory. It reaps orphans, and ends with its input.
set -euo pipefail
ip link set lo up
hostname agents-1
umount --recursive --lazy /sys/fs/cgroup || true
mount -t tmpfs tmpfs /sys/fs/cgroup
for name in "$@"; do
    mkdir "/sys/fs/cgroup/$name"
    mount -t cgroup -o "$name" cgroup "/sys/fs/cgroup/$name"  # Its root is the cgroup that was made for this run.
done
for path in /run /dev/shm /var/tmp; do mount -t tmpfs tmpfs $path; done
for path in /etc /opt /var/lib /var/cache; do
    mkdir -p /run/layers$path/{upper,work}
    mount -t overlay overlay -o lowerdir=$path,upperdir=/run/layers$path/upper,workdir=/run/layers$path/work $path
done
mount --bind -o ro /proc/sys /proc/sys  # dockerd would raise limits of the whole kernel.
echo ready
cat
exit
