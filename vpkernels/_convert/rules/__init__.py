"""What each torch function does to an uncertain value, by family."""
