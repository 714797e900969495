"""`type: docker`: containers of Docker or Podman."""
