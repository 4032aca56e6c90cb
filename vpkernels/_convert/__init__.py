"""The converter: running a model on uncertain values. CONTRIBUTING.md follows one call through it.

Each part imports only those before it: core, copying, reference, rules, noise, methods, intercept,
and then the files of this folder.
"""

from . import format_1  # noqa: F401
