"""Scaled dot-product attention and its backward, on tiles, in the manner of FlashAttention."""
