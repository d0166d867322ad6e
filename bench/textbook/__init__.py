"""Eight textbook kernels, each written the same way for every compiler."""
