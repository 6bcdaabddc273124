"""Answers about a node: what its rules do, what would change, and why a Service fails."""
