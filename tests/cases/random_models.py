"""Random models of several operators, each made from a seed as Python source.

They mix views, in-place writes, aliases, broadcasting, types, shared weights, masks and state.
"""

import contextlib
import math
import random

import torch
import torch.nn.functional as F

ARGS = ("x", "y", "ids", "mask", "pos")
ROWS = 11
"""The number of rows in a table that `ids` indexes."""
_TRIES = 200
_MAX_ELEMENTS, _MAX_RANK, _MAX_VALUE = 20_000, 6, 1e3
# A kind of step that is listed twice is twice as likely.
_CONTINUOUS_KINDS = (
    "view view pointwise binary reduction in_place in_place layer layer masking indexing stateful"
).split()
_ALL_KINDS = _CONTINUOUS_KINDS + ["mixed_types"] * 3
_ACTIVATIONS = "relu gelu silu hardswish hardtanh elu softplus leaky_relu mish relu6".split()


class Model(torch.nn.Module):
    """Runs the source of a Recipe, on its own copies of the weights and buffers."""

    def __init__(self, recipe):
        super().__init__()
        for name, value in recipe.weights.items():
            self.register_parameter(name, torch.nn.Parameter(value.clone(), requires_grad=False))
        for name, value in recipe.buffers.items():
            self.register_buffer(name, value.clone())
        scope = {"torch": torch, "F": F}
        exec(recipe.source, scope)
        self.__class__ = type("Model", (Model,), {"forward": scope["forward"]})


class Recipe:
    """Writes a model line by line. Each line is run at once, and dropped if PyTorch refuses it.

    With `continuous`, no line rounds or compares floats, so the model can be quantized.
    """

    def __init__(self, seed, continuous):
        rng = self.rng = random.Random(seed)
        torch.manual_seed(seed)
        self.continuous = continuous
        rank = rng.choice([2, 3, 3, 4, 4, 4, 5])
        *outer, last = (rng.choice([1, 2, 3, 4, 5, 6, 8]) for _ in range(rank))
        self.x_shape = (*outer, max(last, 3))
        self.y_shape = tuple(rng.choice([n, n, 1]) for n in self.x_shape[rng.randrange(rank) :])
        self.lines, self.weights, self.buffers = [], {}, {}
        # These inputs have the largest `pos`, so a line that runs on them runs on any others.
        self.values = dict(zip(ARGS, self.inputs(2)))
        self.module = torch.nn.Module()
        wanted_lines = rng.randint(4, 16)
        for _ in range(_TRIES):
            if len(self.lines) >= wanted_lines:
                break
            with contextlib.suppress(
                RuntimeError, LookupError, ValueError, TypeError, AssertionError
            ):
                self.step()
        made = [name for name in self.values if name not in ARGS] or ["x"]
        self.results = sorted({made[-1], *rng.sample(made, min(len(made), 3))})

    @property
    def source(self):
        body = [*self.lines, f"return ({', '.join(self.results)},)"]
        return "\n    ".join([f"def forward(self, {', '.join(ARGS)}):", *body])

    def inputs(self, seed, example=False):
        """The example masks nothing and has only small indices, so it is unlike other inputs."""
        generator, width = torch.Generator().manual_seed(seed), self.x_shape[-1]
        mask = torch.rand(width, generator=generator) < (1 if example else 0.6)
        mask[seed % width] = True
        ids = torch.randint(3 if example else ROWS, self.x_shape[:2], generator=generator)
        pos = torch.tensor([0 if example else seed % 3])
        x, y = (torch.randn(shape, generator=generator) for shape in (self.x_shape, self.y_shape))
        return x, y, ids, mask, pos

    def pick(self, kinds="f"):
        """The name of a value, most often a recent one, that is float, integer or bool."""

        def kind(tensor):
            return "f" if tensor.is_floating_point() else "b" if tensor.dtype is torch.bool else "i"

        names = [name for name, tensor in self.values.items() if kind(tensor) in kinds]
        return self.rng.choice(names[-3:] if self.rng.random() < 0.6 else names)

    def weight(self, *shape, fan=1, positive=False):
        """A weight of this shape, which is often one that another layer already uses."""
        same = [name for name, w in self.weights.items() if w.shape == shape and not positive]
        if same and self.rng.random() < 0.5:
            return "self." + self.rng.choice(same)
        name, value = f"w{len(self.weights)}", torch.randn(shape) / math.sqrt(fan)
        self.weights[name] = value.abs() + 0.5 if positive else value
        setattr(self.module, name, self.weights[name])
        return "self." + name

    def buffer(self, shape):
        name = f"s{len(self.buffers)}"
        self.buffers[name] = torch.randn(shape) * self.rng.choice([0, 1])
        setattr(self.module, name, self.buffers[name].clone())
        return "self." + name

    def add(self, text, statement=False):
        name = f"v{len(self.lines)}"
        line = text if statement else f"{name} = {text}"
        scope = {"torch": torch, "F": F, "self": self.module, **self.values}
        exec(line, scope)
        if not statement:
            value = scope[name]
            assert 0 < value.numel() < _MAX_ELEMENTS and value.dim() <= _MAX_RANK
            assert value.float().abs().max() < _MAX_VALUE
            self.values[name] = value
        self.lines.append(line)

    def check_writable(self, tensor):
        """Indices and masks must stay valid, and a write to overlapping elements is undefined."""
        storage = tensor.untyped_storage()
        for name in ("ids", "pos", "mask"):
            assert self.values[name].untyped_storage().data_ptr() != storage.data_ptr()
        offsets = torch.arange(storage.nbytes()).as_strided(tensor.shape, tensor.stride())
        assert offsets.unique().numel() == tensor.numel()

    def step(self):
        """Draw operands `a` and `b`, and arguments that suit `a`, for one kind of line."""
        rng, choose = self.rng, self.rng.choice
        kind = choose(_CONTINUOUS_KINDS if self.continuous else _ALL_KINDS)
        any_type = not self.continuous and kind in ("view", "reduction", "in_place")
        a, b = self.pick(choose("ffffib") if any_type else "f"), self.pick()
        tensor = self.values[a]
        shape, rank = tuple(tensor.shape), tensor.dim()
        dim, dim2 = rng.randrange(-rank, rank), rng.randrange(-rank, rank)
        slices = [":", ":", "1:", ":-1", "::2", "-2:", "0", "-1", "1::3"]
        getattr(self, kind)(
            rng=rng,
            choose=choose,
            weight=self.weight,
            a=a,
            b=b,
            tensor=tensor,
            shape=shape,
            rank=rank,
            dim=dim,
            dim2=dim2,
            length=rng.randint(1, shape[dim]),
            order=rng.sample(range(rank), rank),
            cut=", ".join(choose(slices) for _ in range(rng.randint(1, rank))),
            number=choose([0.5, -1.5, 2, -1, 3, 0.1, 1, 0]),
        )

    def view(self, choose, a, shape, dim, dim2, length, order, cut, **_):
        self.add(
            a
            + choose(
                [
                    f".transpose({dim}, {dim2})",
                    f".permute({order})",
                    f"[{cut}]",
                    "[..., None, ::2]",
                    f".unsqueeze({dim})",
                    f".squeeze({dim})",
                    ".squeeze()",
                    f".flatten({dim})",
                    ".reshape(-1)",
                    f".reshape({[shape[i] for i in order]})",
                    f".view({[shape[i] for i in order]})",
                    f".flip({dim})",
                    f".roll({length}, {dim})",
                    f".roll({-length})",
                    f".narrow({dim}, {-length}, {length})",
                    f".chunk(2, {dim})[-1]",
                    f".split({length}, {dim})[0]",
                    f".unbind({dim})[-1]",
                    f".diagonal({choose([0, 1, -1])}, {dim}, {dim2})",
                    f".unfold({dim}, {length}, {choose([1, 2])})",
                    f".expand(2, {str(list(shape))[1:-1]})",
                    ".contiguous()",
                    ".clone()",
                    ".detach()",
                    f".movedim({dim}, {dim2})",
                    f".repeat_interleave(2, {dim})",
                    f".repeat({[choose([1, 1, 2]) for _ in shape]})",
                    f".tril({choose([0, -1, 1])})",
                    ".mT",
                    ".float()",
                ]
            )
        )

    def pointwise(self, choose, weight, a, shape, dim, number, **_):
        self.add(
            choose(
                [
                    f"F.{choose(_ACTIVATIONS)}({a})",
                    f"{a}.{choose('tanh sigmoid abs neg erf square sin atan'.split())}()",
                    f"{a} * {number}",
                    f"{number} - {a}",
                    f"{a} / {number or 4}",
                    f"{a}.clamp({choose([-1, 0, 0.2])}, {choose([0.5, 2, None])})",
                    f"({a}.abs() + 1).{choose(['log', 'sqrt', 'rsqrt', 'reciprocal'])}()",
                    f"F.glu({a}, {dim})",
                    f"F.dropout({a}, 0.3, False)",
                    f"{a} * {weight(shape[-1])} + {weight(shape[-1])}",
                ]
            )
        )

    def binary(self, choose, a, b, dim, number, **_):
        self.add(
            choose(
                [
                    f"{a} {choose('+-*')} {b}",
                    f"{a} {choose('+-*')} {b}",
                    f"torch.{choose(['add', 'sub'])}({a}, {b}, alpha={number})",
                    f"torch.{choose(['maximum', 'minimum'])}({a}, {b})",
                    f"{a} / ({b}.abs() + 1)",
                    f"torch.cat([{a}, {b}, {a}], {dim})",
                    f"torch.stack([{a}, {b}], {dim})",
                    f"{a} @ {b}.mT",
                    f"{a}.mT @ {b}",
                    f"torch.lerp({a}, {b}, 0.3)",
                    f"torch.addcmul({a}, {a}, {b}, value={number})",
                ]
            )
        )

    def reduction(self, choose, a, dim, dim2, length, **_):
        keep, reduce = choose([True, False]), choose(["sum", "mean", "amax", "amin", "logsumexp"])
        self.add(
            a
            + choose(
                [
                    f".{reduce}({choose([dim, (dim, dim2)])}, {keep})",
                    f".{choose(['var', 'std'])}({dim}, correction=0, keepdim={keep})",
                    f".cumsum({dim})",
                    f".{choose(['softmax', 'log_softmax'])}({dim})",
                    f".max({dim}, {keep})[0]",
                    f".norm(dim={dim})",
                    f".sort({dim})[0]",
                    f".topk({length}, {dim})[0]",
                ]
            )
        )

    def in_place(self, choose, a, b, tensor, shape, dim, dim2, cut, number, **_):
        self.check_writable(tensor)
        self.add(
            choose(
                [
                    f"{a}.{choose(['add_', 'mul_', 'sub_', 'copy_'])}({b}.clone())",
                    f"{a}.{choose(['relu_', 'neg_', 'tanh_', 'abs_'])}()",
                    f"{a}[{cut}] = {number}",
                    f"{a}[{cut}] *= {number}",
                    f"{a}[{cut}] += {b}.mean()",
                    f"{a}.add_({number})",
                    f"{a}.masked_fill_(~mask, {number})",
                    f"{a}.clamp_(-0.5, 0.7)",
                    f"{a}[..., pos] = {number}",
                    f"{a}.index_fill_({dim}, pos % {shape[dim]}, {number})",
                    f"{a}.transpose({dim}, {dim2})[0].zero_()",
                    f"{a}.index_add_({dim}, pos % {shape[dim]}, {a}.sum({dim}, True))",
                    f"F.silu({a}, inplace=True)",
                ]
            ),
            statement=True,
        )

    def layer(self, rng, choose, weight, a, shape, rank, dim, number, **_):
        channels, width, out = shape[1], shape[-1], choose([1, 2, 4, 5])
        size, stride, pad = choose([1, 2, 3]), choose([1, 1, 2, 3]), choose([0, 0, 1])
        groups, kernel = choose([1, 1, channels]), (size,) * (rank - 2)
        dims = min(max(rank - 2, 1), 3)
        pool = f"pool{choose([1, 2])}d({a}, {size}, {stride}, {pad}"
        ceil_mode, count_pad = choose([True, False]), choose([True, False])
        resize = choose(["nearest", "bilinear", "linear", "nearest-exact"])
        pad_mode = choose(["reflect", "replicate", "circular"])
        # These are functions, so that only the chosen layer makes weights.
        layers = [
            lambda: f"F.linear({a}, {weight(out, width, fan=width)}, {weight(out)})",
            lambda: f"F.linear({a}, {weight(width, width, fan=width)}.T)",
            lambda: (
                f"F.conv{dims}d({a}, "
                f"{weight(out * groups, channels // groups, *kernel, fan=channels * size)}, "
                f"{weight(out * groups)}, {stride}, {pad}, {choose([1, 1, 2])}, {groups})"
            ),
            lambda: (
                f"F.conv_transpose{dims}d({a}, {weight(channels, out, *kernel, fan=channels)}, "
                f"None, {stride}, {pad}, {rng.randrange(stride)}, {groups})"
            ),
            lambda: f"F.max_{pool}, ceil_mode={ceil_mode})",
            lambda: f"F.avg_{pool}, {ceil_mode}, {count_pad})",
            lambda: f"F.adaptive_{choose(['avg', 'max'])}_pool2d({a}, ({size}, {out}))",
            lambda: (
                f"F.batch_norm({a}, {weight(channels)}, {weight(channels, positive=True)}, "
                f"{weight(channels)}, {weight(channels)})"
            ),
            lambda: f"F.{choose(['layer', 'rms'])}_norm({a}, [{width}], {weight(width)}, eps=1e-2)",
            lambda: f"F.group_norm({a}, {groups}, eps=1e-2)",
            lambda: f"F.normalize({a}, dim={dim}, eps=0.1)",
            lambda: f"F.interpolate({a}, scale_factor={choose([2, 1.5, 0.5, 3])}, mode={resize!r})",
            lambda: f"F.pad({a}, {(choose([0, 1, 2, -1]), choose([0, 1, 2]))}, value={number})",
            lambda: f"F.pad({a}, {choose([(1, 2), (1, 2, 0, 1)])}, {pad_mode!r})",
            lambda: f"F.prelu({a}, {weight(channels)})",
        ]
        self.add(choose(layers)())

    def masking(self, choose, a, b, shape, **_):
        big = choose(["float('-inf')", "-1e9", "-1e4", "torch.finfo(torch.float32).min"])
        self.add(
            choose(
                [
                    f"{a}.masked_fill(~mask, {big}).softmax(-1)",
                    f"torch.where(mask, {a}, {b})",
                    f"{a} * mask",
                    f"({a} + (1 - mask.float()) * -1e4).softmax(-1)",
                    f"({a} * mask).sum(-1) / mask.sum()",
                    f"F.scaled_dot_product_attention({a}.mT, {a}.mT, {a}.mT, attn_mask=mask[None])",
                    f"F.scaled_dot_product_attention({a}, {b}, {b}, is_causal=True)",
                    f"{a}.masked_fill(torch.arange({shape[-1]}) > pos, {big}).softmax(-1)",
                ]
            )
        )

    def indexing(self, choose, weight, a, shape, dim, **_):
        self.add(
            choose(
                [
                    lambda: f"F.embedding(ids, {weight(ROWS, shape[-1])})",
                    lambda: f"{a}.index_select({dim}, pos % {shape[dim]})",
                    lambda: f"{a}[..., ids % {shape[-1]}]",
                    lambda: f"{a}[..., -1 - pos]",
                    lambda: f"{weight(ROWS)}[ids - 5]",
                    lambda: f"F.one_hot(ids, {ROWS}).float()",
                    lambda: f"{a}[ids[0] % {shape[0]}, ..., pos]",
                    lambda: f"{a}.gather({dim}, (pos % {shape[dim]}).expand({shape}))",
                ]
            )()
        )

    def stateful(self, rng, choose, a, shape, **_):
        if rng.random() < 0.5:
            state = self.buffer(shape)
            self.add(
                choose(
                    [
                        f"{state}.mul_(0.5).add_({a})",
                        f"{state}.copy_({a})",
                        f"{state}.lerp_({a}, 0.5)",
                    ]
                ),
                statement=True,
            )
        else:
            state = self.buffer((3, *shape))
            self.add(
                choose(
                    [
                        f"{state}[pos] = {a}",
                        f"{state}.index_copy_(0, pos, {a}[None])",
                        f"{state}.copy_(torch.cat([{state}[1:], {a}[None]]))",
                    ]
                ),
                statement=True,
            )
        self.add(state + choose([" + 0", ".clone()", ".sum(0)"]))

    def mixed_types(self, choose, a, b, number, **_):
        rounding = choose(["int", "long", "floor", "round", "trunc", "sign"])
        i, j, m, p = (self.pick("i"), self.pick("ib"), self.pick("b"), self.pick("b"))
        self.add(
            choose(
                [
                    f"{choose('xy')} {choose(['>', '<=', '!='])} {number}",
                    f"{i} {choose(['>', '==', '<'])} {choose([1, 2.5, j])}",
                    f"{m} {choose('&|^+*')} {p}",
                    f"~{m}",
                    f"{i} {choose('+-*')} {j}",
                    f"({i} - 5) {choose(['//', '%', '/'])} {choose([2, -3])}",
                    f"{a} {choose('+*')} {j}",
                    f"{j}.{choose(['float', 'int', 'long', 'bool', 'short', 'byte', 'char'])}()",
                    f"({choose('xy')} * 4).{rounding}()",
                    f"torch.where({m}, {choose([i, a, 1])}, {choose([j, b, 2.5])})",
                    f"{choose('xy')}.argm{choose(['ax', 'in'])}(-1)",
                    f"{m}.{choose(['any', 'all', 'sum', 'cumsum'])}(-1)",
                    f"{i}.clamp(-1, {choose([3, 2.5])})",
                    f"{i}.abs() ** 2",
                    f"torch.div({i} - 4, 3, rounding_mode='trunc')",
                    f"{i} {choose(['&', '>>', '<<', '^'])} 2",
                    f"{i}.argmax(-1)",
                ]
            )
        )
