"""The back ends that make the summaries of tiles, and attend to those of the skipped ones."""
