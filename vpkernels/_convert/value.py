"""Pickles of format 1 name these classes. Loading one rebuilds all that held them."""

from collections import namedtuple

View = namedtuple("View", "parent replay seen")


class Uncertain:
    pass


class UncertainParameter:
    pass
