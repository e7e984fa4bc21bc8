"""From a checkpoint to a folder that other code loads. docs/library.md describes it."""
