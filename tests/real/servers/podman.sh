#!/bin/bash
# Becomes Podman's API, on /run/podman/podman.sock. Its argument is the folder with the unpacked Debian packages.
set -euo pipefail
mkdir -p /etc/containers /run/podman /run/lib
cp -P "$1"/usr/lib/*-linux-gnu/lib*.so.* /run/lib
ldconfig /run/lib  # Podman restarts containers from a child that gets no LD_LIBRARY_PATH.
echo '{"default": [{"type": "insecureAcceptAnything"}]}' > /etc/containers/policy.json  # Only local images exist.
cat > /etc/containers/storage.conf <<END
[storage]
driver = "overlay"
graphroot = "$PWD/podman"
runroot = "/run/containers/storage"
END
cat > /etc/containers/containers.conf <<END
[containers]
netns = "none"
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
runtime = "runc"
conmon_path = ["$1/usr/bin/conmon"]
[engine.runtimes]
runc = ["$1/usr/sbin/runc"]
END
exec podman system service --time 0 unix:///run/podman/podman.sock
