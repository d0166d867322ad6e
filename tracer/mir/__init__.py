"""The mid-level IR: functions of basic blocks with typed parameters."""
