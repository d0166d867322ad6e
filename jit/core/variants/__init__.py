"""The compiled variants of a kernel: making them, finding them again and showing them."""
