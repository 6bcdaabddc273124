"""Keeps clients from seeing an endpoint that fails, for `--endpoint-health`.

             ┌─► refusals ──┐
    table ───┼─► silence ───┴─► monitor ─► the plan (core/endpoint_health.py)
             └─► dead_connections

The table shows what becomes of each connection. A failed one is retried by its own client, which
sends its SYN again: kproxy only sees to it that this SYN meets the rules afresh, and that those
avoid the endpoints which the monitor knows to fail.
"""
