"""Predicts the step time and the memory of a run on a cluster, without that cluster."""
