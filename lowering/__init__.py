"""From the MIR to machine code: passes, intrinsics, LLVM emission and the back ends."""
