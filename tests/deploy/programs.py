"""Small programs that between them have every kind of port and wiring. Each is compiled once."""

import functools
from pathlib import Path
from unittest import mock

import torch
from torch import nn

import tosakit
from tests.support import FP, INT, U55, U85, Net
from tosakit.backends.ethos_u import EthosU

FIXTURES = Path(__file__).parent / "fixtures"
CASES = {}


def compiled_once(make):
    """`make` gives a program, and a function that draws the inputs of some calls in a row."""

    @functools.cache
    def cached(*args):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return make(*args)

    @functools.wraps(make)
    def fresh(*args):
        program, draw = cached(*args)
        program.reset()
        return program, [*draw(), *draw(), *draw()]

    return fresh


def case(make):
    CASES[make.__name__] = compiled_once(make)
    return CASES[make.__name__]


def compiled(model, draw, target, **options):
    if target != FP:
        options |= {"calibration": [call for _ in range(8) for call in draw()], "min_sqnr": None}
    return tosakit.compile(model, draw()[0], target, **options), draw


def small_streams():
    """Has an NPU's stream hold one convolution, so that a small model needs several delegates."""

    def fits(self, graph):
        return sum(node.op in ("CONV2D", "MATMUL") for node in graph.nodes) <= 1

    return mock.patch.object(EthosU, "fits", fits)


def results_of(program, call):
    """The output tensors and then the written inputs, as every format orders them."""
    inputs = [tensor.clone() for tensor in call]
    outputs = program(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    written = program.variant_for(*call).signature.written_inputs
    return [out for out in outputs if torch.is_tensor(out)] + [inputs[i] for i in written]


def method_for(program, call):
    variant = program.variant_for(*call)
    return next((name for name, v in program.variants.items() if v is variant), "forward")


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)
        self.register_buffer("memory", torch.tensor([[1.0, -1.0, 0.5, 2.0]]))

    def forward(self, image, unread, bias):
        features = self.conv(image)
        self.memory.copy_(0.5 * self.memory + features.mean((2, 3)) + bias)
        return features, 2 * self.memory


def _recurrent_call():
    return [(torch.randn(2, 3, 6, 5)[:1], torch.randn(2), torch.randn(1, 4))]


@case
def recurrent(target=U55):
    """Several ports, an unread input, NHWC images, and state that does not start at zero."""
    return compiled(Recurrent().eval(), _recurrent_call, target, nhwc_io=True)


@case
def dedicated_sram():
    target = tosakit.Target.ethos_u("ethos-u65-256", memory_mode="Dedicated_Sram")
    return compiled(Recurrent().eval(), _recurrent_call, target)


@case
def integer_io():
    program, _ = compiled(Recurrent().eval(), _recurrent_call, U55, integer_io=True)

    def draw():
        specs = program.signature.tensors
        return [tuple(torch.randint(-99, 99, spec.shape).to(spec.dtype) for spec in specs)]

    return program, draw


@case
def narrowed(target=U85):
    """int64 on both sides, and a camera's bytes."""

    def forward(m, ids, frame):
        scores = m.table(ids) + frame.float() / 255
        return scores, scores.argmax(-1)

    def draw():
        return [(torch.randint(9, (1, 3)), torch.randint(256, (1, 3, 4), dtype=torch.uint8))]

    return compiled(Net(forward, table=nn.Embedding(9, 4)), draw, target)


@case
def passing_through(target=U55):
    """Outputs and state that are only copies, and an input that the model writes."""

    def forward(m, x, kept, written):
        y = m.layer(m.layer(x + m.older).relu())
        oldest = m.older.clone()
        m.older.copy_(m.newer)
        m.newer.copy_(x)
        written.add_(1)
        return y, kept, None, torch.arange(3.0), oldest, y

    state = {"older": torch.full((1, 4), 0.5), "newer": torch.full((1, 4), -0.25)}
    model = Net(forward, layer=nn.Linear(4, 4), **state)
    return compiled(model, lambda: [(torch.randn(1, 4), torch.randn(2), torch.randn(3))], target)


@case
def passing_by():
    """The same in several delegates, where what is only copied passes through none of them."""
    with small_streams():
        program, draw = passing_through.__wrapped__()
    assert len(program.delegates) > 1
    return program, draw


@case
def in_a_row():
    """Delegates with nothing between them, which differ in their precision."""

    def forward(m, x):
        early = m.first(x)
        m.memory.copy_(0.5 * m.memory + early)
        return early, m.third(m.second(early) + m.memory) + x

    layers = {name: nn.Conv2d(2, 2, 3, padding=1) for name in ("first", "second", "third")}
    model = Net(forward, memory=torch.ones(1, 2, 4, 3), **layers)
    with small_streams():
        options = {"nhwc_io": True, "precision": {"second": 16}}
        program, draw = compiled(model, lambda: [(torch.randn(1, 2, 4, 3),)], U55, **options)
    assert len(program.delegates) > 2 and not program.fallbacks
    return program, draw


def _with_variants(forward, target=U55):
    def draw():
        return [(torch.randn(3, 4),), (torch.randn(1, 4),), (torch.randn(1, 4),)]

    model = Net(forward, layer=nn.Linear(4, 4), memory=torch.ones(4))
    return compiled(model, draw, target, variants={"one step": draw()[1]})


def _remember(m, x):
    m.memory.copy_(0.5 * m.memory + m.layer(x).sum(0))
    return x + m.memory


@case
def variants():
    return _with_variants(_remember)


@case
def on_the_host(target=U55):
    """Variants and state, around an operator that no target takes."""

    def forward(m, x):
        return m.layer(_remember(m, x).double().sin().float()), x.double().t()

    program, draw = _with_variants(forward, target)
    assert program.fallbacks
    return program, draw


def _at_three_widths(target, last=lambda y: y):
    def draw():
        return [(torch.randn(1, 3, 24, width),) for width in (24, 48, 96)]

    layers = nn.Sequential(nn.Conv2d(3, 64, 3, 2), nn.ReLU(), nn.Conv2d(64, 64, 3, 2))
    _, mid, wide = draw()
    model = Net(lambda m, x: last(m.layers(x)), layers=layers)
    return compiled(model, draw, target, variants={"mid": mid, "wide": wide})


@case
def three_shapes(target=U55):
    """Vela encodes its weights in other blocks and slices for each shape."""
    return _at_three_widths(target)


@case
def three_shapes_and_the_host():
    return _at_three_widths(U55, lambda y: y.double() * 2)


@case
def host_ports():
    """Every kind of port, input and output, in a program that goes through ExecuTorch."""

    def forward(m, image, unread, ids, written):
        y = m.conv(image)
        m.count.add_(1)
        written.add_(1)
        m.memory.copy_(0.5 * m.memory + y.mean())
        best = y.flatten().topk(2).indices + m.count
        return y, m.table(ids) + m.memory, best, None, torch.ones(2), unread, y

    def draw():
        return [(torch.randn(1, 2, 3, 4), torch.randn(2), torch.randint(5, (2,)), torch.randn(2))]

    parts = {"conv": nn.Conv2d(2, 2, 1), "table": nn.Embedding(5, 3)}
    model = Net(forward, count=torch.tensor(3), memory=torch.ones(1), **parts)
    return compiled(model, draw, U85, nhwc_io=True, keep_on_host=["aten.topk"])


@case
def scalars_and_empties():
    model = Net(lambda m, x, mask, empty: (torch.where(mask, x, -x).sum(), x > 0, empty + 1))
    return compiled(model, lambda: [(torch.randn(()), torch.randn(3) > 0, torch.ones(0))], U85)


@case
def first_release():
    """Saved by tosakit 0.1.0, unverified, with an input that Vela dropped."""
    return tosakit.load(FIXTURES / "v1_unread"), lambda: [(torch.randn(1, 4), torch.randn(1, 4))]


WHOLLY_ON_THE_NPU = [name for name in CASES if "host" not in name]
ON_VULKAN = [("recurrent", FP), ("recurrent", INT), ("narrowed", INT)]
