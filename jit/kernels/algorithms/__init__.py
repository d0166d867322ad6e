"""Device-wide algorithms: reductions, scans, sorting and selection."""
