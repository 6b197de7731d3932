"""When a value is a mask, which only means "leave this out" and is no part of a signal."""

MASK_THRESHOLD = 1e30
"""From this magnitude up, a value is a mask wherever it is."""
FINITE_MASK_THRESHOLD = 5e3
"""From this magnitude up, a negative value may be a mask, as -1e4 and -1e9 are before a softmax."""
MASK_GAP = 8
"""Such a mask is at least this many times as large as any value that it is used with."""
