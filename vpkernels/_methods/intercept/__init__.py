"""Runs the user's forward: the mode, the uncertain value, scopes, aliases and in-place writes."""
