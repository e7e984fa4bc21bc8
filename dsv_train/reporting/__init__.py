"""One HTML page on a run, or on several: charts, where a query looks, and samples."""
