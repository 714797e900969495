"""Getting onto a host: the first config, and the service."""
