"""The one exception that reaches users as a line of text instead of a traceback."""


class UserError(Exception):
    """Something that the user can put right. The message names the cause."""
