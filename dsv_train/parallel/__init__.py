"""Ranks, sharding, and the exchanges and plans of context parallelism."""
