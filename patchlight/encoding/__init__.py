"""Frozen encoders: from uint8 patches to float32 features, and from those to a slide vector."""
