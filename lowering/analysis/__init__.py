"""Questions about the MIR. An analysis changes nothing."""
