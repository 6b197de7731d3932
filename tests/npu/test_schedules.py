"""The choice of a schedule at the very edge of the SRAM budget."""

import torch
from torch import nn, randn

import tosakit
from tests.support import U55


def test_a_budget_of_exactly_the_fastest_schedules_size_costs_no_speed():
    model, x = nn.Sequential(nn.Conv2d(16, 32, 3), nn.Conv2d(32, 32, 3)), randn(1, 16, 12, 12)
    exported = torch.export.export(model.eval(), (x,))

    def build(**options):
        target = tosakit.Target.ethos_u(U55, **options)
        return tosakit.compile(exported, target=target, calibration=[(x,)]).npu[0]

    fastest = build()
    exact = build(sram_bytes=fastest.sram_bytes)
    assert (exact.sram_bytes, exact.cycles) == (fastest.sram_bytes, fastest.cycles)
    # The smallest schedule would also fit, so the model must be one that it slows down.
    assert build(smallest=True).cycles > fastest.cycles
