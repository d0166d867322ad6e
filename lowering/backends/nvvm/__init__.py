"""The back end that compiles through NVIDIA's libNVVM, and so can link C++ at the level of LTO-IR."""
