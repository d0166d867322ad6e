"""Loaded code and its launch, on either target."""
