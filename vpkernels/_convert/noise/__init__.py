"""What is random in a model."""
