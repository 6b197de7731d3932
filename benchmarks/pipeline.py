"""Times a small tester pipeline, and partitioning as graphs grow. Prints one line of JSON."""

import json

import torch
from torch import nn

from benchmarks.measure import FP, INT, timed
from partitioner import partition
from tosakit.testing import ArmTester


def tester_pipeline():
    module = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    tester = ArmTester(module, (torch.randn(1, 4, 8, 8),), INT).quantize().export().to_edge()
    tester.partition().to_executorch().run_method_and_compare_outputs()


class Chain(nn.Module):
    """Ten operators a round, of which one stays on the host."""

    def __init__(self, operators):
        super().__init__()
        self.rounds = operators // 10

    def forward(self, x):
        for _ in range(self.rounds):
            y = (x.t() * 2).tanh() + x
            x = (torch.special.airy_ai(y) - y.t()).sigmoid() * x
        return x


def main():
    torch.set_num_threads(1)
    tester_pipeline()
    figures = {"Tester, int8 convolution and batch norm, every stage": timed(tester_pipeline, 5)[0]}
    for size in (1_000, 10_000):
        exported = torch.export.export(Chain(size), (torch.randn(4, 4),))
        seconds, _ = timed(lambda exported=exported: partition(exported, FP))
        figures[f"Partition and lower {size:,} nodes into {size // 10 + 1:,} delegates"] = seconds
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
