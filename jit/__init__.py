"""bytewarp compiles ordinary Python functions into CUDA kernels."""
