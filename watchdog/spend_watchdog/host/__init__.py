"""This machine: its processes, cgroups and systemd."""
