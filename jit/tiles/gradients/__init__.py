"""Extends `lowering.gradients` to whole tiles, before they are lowered. Start reading at `transform`."""
