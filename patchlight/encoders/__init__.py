"""Frozen timm encoders: uint8 patches in, float32 features out."""
