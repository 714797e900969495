"""Real Docker, Podman and Kubernetes, each in private namespaces."""
