"""One reading of usage for each API, shared by the gateway, the agents' logs and the polled sources.

Each API's module has a `read`, which takes a decoded reply and gives a `Report`. It runs for every call
and every log line, so it is plain Python and knows no prices.
"""
