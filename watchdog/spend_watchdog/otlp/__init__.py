"""Receives OpenTelemetry over HTTP, and finds the model calls in it, for the `otlp` source."""
