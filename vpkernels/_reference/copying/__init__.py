"""Private copies of a model and of its arguments, which leave the originals as they are."""
