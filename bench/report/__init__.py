"""What is made from the rows of a run: the table, the charts and the figures in docs/performance.md."""
