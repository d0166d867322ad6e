"""The host's half of a kernel's safety: what each launch must guarantee."""
