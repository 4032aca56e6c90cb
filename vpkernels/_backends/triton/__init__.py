"""The Triton kernels. Importing `launch` imports Triton, so it is done on first use."""
