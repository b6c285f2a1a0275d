"""Integer arithmetic that the standard library has no name for."""


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def round_down(value: int, multiple: int) -> int:
    return value // multiple * multiple
