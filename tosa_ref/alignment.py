"""Sizes in whole units, for all code that lays out memory."""


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
