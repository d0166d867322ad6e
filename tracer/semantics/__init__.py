"""What Python's operations mean for numbers, arrays, containers and objects."""
