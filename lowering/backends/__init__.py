"""Back ends: each turns the MIR into code for one kind of machine."""
