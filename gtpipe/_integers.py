"""Integer arithmetic that Python has no name for."""


def ceil_div(dividend: int, divisor: int) -> int:
    """The quotient, rounded up. It is exact for integers of any size, unlike `math.ceil(a / b)`."""
    return (dividend + divisor - 1) // divisor
