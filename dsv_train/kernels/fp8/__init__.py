"""Casts to fp8 for the matrix products."""
