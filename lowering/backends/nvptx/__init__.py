"""The GPU back end: LLVM's NVPTX target."""
