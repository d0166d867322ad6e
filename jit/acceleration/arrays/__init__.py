"""Where each array's elements are, the expressions that will compute them, and the kernels that do."""
