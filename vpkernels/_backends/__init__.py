"""The fused kernels, and the routes by which a problem reaches the fastest of them."""
