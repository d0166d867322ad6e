"""What a benchmark is written with: arrays on the machine under test, clocks, and the comparison itself."""
