"""Hydra groups, and the typed config that they are checked into."""
