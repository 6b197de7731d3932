"""What runs where: delegates of TOSA, and the PyTorch graph around them."""

from partitioner.delegate import Delegate, call_delegate
from partitioner.partition import DelegationError, Options, Partition, partition
from partitioner.plan import Fallback, Source
from partitioner.ports import Port

__all__ = [
    "Delegate",
    "DelegationError",
    "Fallback",
    "Options",
    "Partition",
    "Port",
    "Source",
    "call_delegate",
    "partition",
]
