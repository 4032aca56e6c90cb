"""The types that every other part of the converter shares."""
