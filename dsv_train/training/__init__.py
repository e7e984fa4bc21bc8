"""The objective, the step, the loop, checkpoints and metrics."""
