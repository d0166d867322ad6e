"""From the arguments of a call to a signature and flat parameter values."""
