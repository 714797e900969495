"""`type: openai`: the organization's usage, and its keys."""
