"""Thin clients for outside services that several parts share, and model prices."""
