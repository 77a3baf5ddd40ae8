"""The public functions, and the only place where steps are chained.

Each imports its steps when it is called, so that a command loads only what it uses.
"""
