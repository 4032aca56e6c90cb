"""The error by which the package declines to give a number that might be wrong."""


class Refusal(Exception):
    """The result might be wrong, so there is none. The `message` names the cause and a way out.

    Each refusal is also a NotImplementedError, a ValueError or a TypeError.
    """

    def __init__(self, message: str) -> None:
        """Exception keeps the message by itself, and Dynamo cannot trace its `__init__`."""


class SharedNoise(Refusal, ValueError):
    """Values that share their noise were to be summed, and nobody has said with which ρ."""
