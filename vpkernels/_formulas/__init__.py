"""Plain torch, for any device and dtype: the definition of every op."""
