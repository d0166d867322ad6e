"""What the tracer knows about each Python value, and how such knowledge is flattened and merged."""
