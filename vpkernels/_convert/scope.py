"""Pickles of format 1 name this class. Loading one rebuilds all that held it."""


class Scope:
    pass
