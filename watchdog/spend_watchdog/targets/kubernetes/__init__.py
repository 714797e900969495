"""`type: kubernetes`: workloads in one namespace."""
