"""A moment pass whose fresh noise is carried to the outputs by backward passes."""
