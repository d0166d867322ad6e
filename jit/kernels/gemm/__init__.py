"""Matrix multiplication: `dispatch` checks a call and picks one of the kernels beside it."""
