#!/bin/bash
# Becomes Docker Engine, on /run/docker.sock. Containers have no network but `none` and `host`.
exec dockerd --data-root "$PWD/docker" --storage-driver overlay2 --exec-opt native.cgroupdriver=cgroupfs \
    --bridge none --iptables=false --ip6tables=false --ip-forward=false --ip-masq=false --shutdown-timeout 1
