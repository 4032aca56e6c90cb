"""Finding out what is random in a model, by watching it run."""
