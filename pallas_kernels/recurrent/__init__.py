"""Layers that keep a state in place of a cache: Mamba, the gated delta rule and Kimi delta attention."""
