"""Running a user's own forward on uncertain values."""
