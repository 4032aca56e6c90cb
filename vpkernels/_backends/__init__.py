"""The implementations of the ops: `reference` defines them, the others are fused kernels."""
