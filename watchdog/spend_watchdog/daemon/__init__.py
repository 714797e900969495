"""The running service: real time, the state folder, signals, and the ways to talk to it."""
