"""Plans for the native launcher, which repeats a launch on the GPU with no Python frame."""
