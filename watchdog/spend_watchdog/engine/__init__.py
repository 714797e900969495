"""Every decision: judging, admitting, enforcing and announcing. It has no threads or sockets of its own."""
