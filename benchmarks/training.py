"""Measures quantization-aware training.

    python -m benchmarks.training digits [NETWORK...]         # What it regains
    python -m benchmarks.training torchao [NETWORK...]        # The same by torchao, and in float
    python -m benchmarks.training rounding                    # Ways to handle weights that flip
    python -m benchmarks.training step [BATCH] [WEIGHT_BITS]  # MobileNetV2's time and memory

Times are CPU seconds on one thread.
"""

import copy
import statistics
import sys
import time
import warnings

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

import tosakit
from benchmarks import models
from tosakit.training.weights import WeightRounding

TARGET = "TOSA-1.0+INT+int4"
# The method and the schedule were chosen on seeds that the reported figures do not use.
SEEDS, TUNING_SEEDS = range(10), range(100, 103)
EPOCHS, BATCH, FLOAT_RATE, STUDENT_RATE = 30, 100, 0.03, 0.01

PIXELS, DIGITS = load_digits(return_X_y=True)
IMAGES, LABELS = torch.tensor(PIXELS).float().view(-1, 1, 8, 8) / 16, torch.tensor(DIGITS)


def dense(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU())


def conv(inputs, outputs, size, stride=1, groups=1):
    layer = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs), nn.ReLU())


def classifier(features, *layers):
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, 10))


NETWORKS = {
    "dense": lambda: classifier(8, nn.Flatten(), dense(64, 8), dense(8, 8), dense(8, 8)),
    "convolutional": lambda: classifier(32, conv(1, 4, 3, 2), conv(4, 8, 3, 2)),
    "separable": lambda: classifier(32, conv(1, 8, 3, 2), conv(8, 8, 3, 2, 8), conv(8, 8, 1)),
}


def fit(model, samples, rate):
    torch.manual_seed(0)
    optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for batch in samples[torch.randperm(len(samples))].split(BATCH):
            optimizer.zero_grad()
            functional.cross_entropy(model(IMAGES[batch]), LABELS[batch]).backward()
            optimizer.step()
        schedule.step()
    return model


def float_network(name, seed):
    """A trained network, its training and test samples, and the options to quantize it with."""
    torch.manual_seed(seed)
    training, testing = torch.randperm(len(LABELS)).split(1200)
    options = {
        "calibration": [(IMAGES[batch],) for batch in training.split(BATCH)],
        "precision": {"": tosakit.Precision(weight_bits=4, per_channel=False)},
        "min_sqnr": None,
    }
    return fit(NETWORKS[name](), training, FLOAT_RATE).eval(), training, testing, options


@torch.no_grad()
def scores(run, samples):
    """In whole batches, since a program has a fixed shape."""
    filled = torch.cat([samples, samples[: -len(samples) % BATCH]])
    return torch.cat([run(IMAGES[batch]) for batch in filled.split(BATCH)])[: len(samples)]


def accuracy(run, samples):
    return 100 * float((scores(run, samples).argmax(1) == LABELS[samples]).float().mean())


def print_mean(label, accuracies, float_accuracies):
    """With the standard error of the difference from the float model."""
    error = (
        statistics.stdev(a - b for a, b in zip(accuracies, float_accuracies)) / len(SEEDS) ** 0.5
    )
    print(f"{label}: {statistics.mean(accuracies):.2f}% ± {error:.2f}", flush=True)


def print_share(name, before, rounded, after):
    """The share of the loss that was regained, with the standard error of a ratio of means."""
    lost, regained = before - rounded, after - rounded
    share = regained.mean() / lost.mean()
    error = (regained - share * lost).std() / len(SEEDS) ** 0.5 / lost.mean()
    print(f"{name} regains {share:.0%} ± {error:.0%}", flush=True)


def digits(*names):
    example = (IMAGES[:BATCH],)
    for name in names or NETWORKS:
        rows = []
        for seed in SEEDS:
            model, training, testing, options = float_network(name, seed)
            student = tosakit.prepare_qat(model, example, TARGET, **options)
            runs = {
                "float": model,
                "calibrated": tosakit.compile(model, example, TARGET, **options),
                "trained": tosakit.compile(fit(student, training, STUDENT_RATE), example, TARGET),
            }
            rows.append([accuracy(run, testing) for run in runs.values()])
        columns = list(zip(*rows))
        for label, column in zip(runs, columns):
            print_mean(f"{name}, {label}", column, columns[0])
        print_share(name, *torch.tensor(columns))


def torchao(*names):
    """Its own flow, which also updates batch norm's statistics and the activations' ranges."""
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from torchao.quantization import pt2e
    from torchao.quantization.pt2e import quantize_pt2e

    config = xnnpack.get_symmetric_quantization_config(is_qat=True, weight_qmin=-7, weight_qmax=7)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    for name in names or NETWORKS:
        # Preparing and converting take longer than training, so all seeds share one graph.
        graph = torch.export.export(NETWORKS[name](), (IMAGES[:BATCH],)).module(check_guards=False)
        prepared = quantize_pt2e.prepare_qat_pt2e(graph, quantizer)
        evaluated, rows = pt2e.move_exported_model_to_eval(copy.deepcopy(prepared)), []
        for seed in SEEDS:
            model, training, testing, _ = float_network(name, seed)
            student = copy.deepcopy(prepared)
            assert not student.load_state_dict(model.state_dict(), strict=False).unexpected_keys
            evaluated.load_state_dict(fit(student, training, STUDENT_RATE).state_dict())
            evaluated.apply(pt2e.disable_observer)
            further = fit(copy.deepcopy(model).train(), training, STUDENT_RATE).eval()
            rows.append([accuracy(run, testing) for run in (evaluated, further, model)])
        by_torchao, in_float, first = zip(*rows)
        print_mean(f"{name}, torchao", by_torchao, first)
        print_mean(f"{name}, trained as long in float", in_float, first)


class LearnedScales(WeightRounding):
    def pull(self, errors, gradient):
        return 0


class Damped(WeightRounding):
    def of_scale(self, levels, errors, gradient):
        return 0


class StraightThrough(LearnedScales, Damped):
    pass


class Averaged(StraightThrough):
    """Evaluates with the mean integers of about the last hundred steps."""

    mean = None

    def integers_of(self, levels, is_training):
        if is_training:
            self.mean = (
                levels.round() if self.mean is None else self.mean.lerp(levels.round(), 0.01)
            )
        return levels.round() if is_training else self.mean.round()


class Frozen(Averaged):
    """Fixes a weight at its mean integer, once it turns back in over 2% of the steps."""

    rate, is_fixed, last, moves = 0, torch.tensor(False), None, torch.tensor(0)

    def integers_of(self, levels, is_training):
        last = levels.round() if self.last is None else self.last
        integers = torch.where(self.is_fixed, last, levels.round())
        if is_training:
            moves = (integers - last).sign()
            self.rate = 0.99 * self.rate + 0.01 * (moves * self.moves < 0)
            self.moves = moves.where(moves != 0, self.moves)
            super().integers_of(integers, is_training)
            is_new = (self.rate > 0.02) & ~self.is_fixed
            self.last = integers = torch.where(is_new, self.mean.round(), integers)
            self.is_fixed = self.is_fixed | is_new
        return integers


METHODS = (StraightThrough, Averaged, Frozen, LearnedScales, Damped, WeightRounding)


def with_method(student, method):
    student = copy.deepcopy(student).train()
    for layer in student.weight_rounding.values():
        layer.__class__ = method
    return student


def copying_gains(seed):
    """The decibels that each method adds to calibration, when a CNN learns its float outputs."""
    torch.manual_seed(seed)
    layers = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.SiLU(), nn.Conv2d(16, 16, 3, 2), nn.ReLU()
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(144, 4)).eval().requires_grad_(False)
    data, unseen = list(torch.randn(64, 16, 3, 10, 10)), torch.randn(512, 3, 10, 10)
    options = {"precision": {"": tosakit.Precision(weight_bits=4)}, "min_sqnr": None}
    first = tosakit.prepare_qat(
        copy.deepcopy(model).requires_grad_(), data[0], TARGET, calibration=data, **options
    )

    def noise(student):
        return float(
            10 * functional.mse_loss(student.eval()(unseen).detach(), model(unseen)).log10()
        )

    pairs = [(x, model(x)) for x in data]
    for method in METHODS:
        student = with_method(first, method)
        optimizer = torch.optim.Adam(student.parameters(), 2e-4, fused=True)
        for x, wanted in pairs * 10:
            optimizer.zero_grad()
            functional.mse_loss(student(x), wanted).backward()
            optimizer.step()
        yield noise(first) - noise(student)


def training_losses(seed):
    """What each method reaches on the network that suffers most from flipping weights."""
    model, training, _, options = float_network("separable", seed)
    first = tosakit.prepare_qat(model, IMAGES[:BATCH], TARGET, **options)
    for method in METHODS:
        student = fit(with_method(first, method), training, STUDENT_RATE).eval()
        yield float(functional.cross_entropy(scores(student, training), LABELS[training]))


def rounding():
    gains, losses = (
        torch.tensor([list(measure(seed)) for seed in TUNING_SEEDS]).mean(0)
        for measure in (copying_gains, training_losses)
    )
    for method, gain, loss in zip(METHODS, gains, losses):
        print(f"{method.__name__}: {gain:+.1f} dB, training loss {loss:.3f}")


def peak_bytes(run):
    """The most memory that tensors made during a call take at once."""
    with torch.profiler.profile(profile_memory=True) as profiler:
        run()
    events = (e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]")
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


def step(batch=8, weight_bits=8):
    model, _, calibration, unseen = models.mobilenet_v2_trained()
    x = torch.cat([image for (image,) in unseen[: int(batch)]])
    precision = {"": tosakit.Precision(weight_bits=int(weight_bits))}
    options = {"calibration": calibration[:4], "precision": precision, "min_sqnr": None}
    student = tosakit.prepare_qat(model, x[:1], TARGET, **options)

    def one_step(module):
        module(x).square().mean().backward()
        optimizers[module].step()
        optimizers[module].zero_grad()

    optimizers = {m: torch.optim.SGD(m.parameters(), 1e-4, 0.9) for m in (model.train(), student)}
    seconds = {module: [] for module in optimizers}
    for module in [*optimizers] * 6:
        start = time.process_time()
        one_step(module)
        seconds[module].append(time.process_time() - start)
    for name, module in {"float": model, "student": student}.items():
        # The optimizer keeps a momentum for each parameter.
        held = [*module.parameters(), *module.parameters(), *module.buffers()]
        memory = peak_bytes(lambda module=module: one_step(module)) + sum(t.nbytes for t in held)
        print(f"{name}: {statistics.median(seconds[module][1:]):.2f} s, {memory / 1e6:.0f} MB")


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    commands = {"digits": digits, "torchao": torchao, "rounding": rounding, "step": step}
    commands[sys.argv[1]](*sys.argv[2:])
