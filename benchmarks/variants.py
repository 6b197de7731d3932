"""Measures programs that have several shapes.

    python -m benchmarks.variants smollm2 [TARGET]
    python -m benchmarks.variants minilm [TARGET]

Each prints its figures as JSON. Times are CPU seconds on one thread.
"""

import json
import resource
import sys
import time

import torch

import tosakit
from benchmarks import models
from benchmarks.timing import cpu_seconds

CONTEXT, CHUNK, TIMED_TOKENS = 256, 32, 24


def chunks(tokens, length):
    spans = torch.arange(len(tokens)).split(length)
    return [{"input_ids": tokens[None, at], "cache_position": at} for at in spans]


def perplexity(run, sequences, length):
    losses = []
    for tokens in sequences:
        logits = torch.cat([run(**call)[0] for call in chunks(tokens, length)])
        losses.append(torch.nn.functional.cross_entropy(logits[:-1], tokens[1:]))
    return float(torch.stack(losses).mean().exp())


def tokens_a_second(run, tokens):
    first, *others = chunks(tokens[: TIMED_TOKENS + 1], 1)
    run(**first)
    start = time.process_time()
    for call in others:
        run(**call)
    return TIMED_TOKENS / (time.process_time() - start)


def smollm2(target):
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(name)
    network = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    network.generation_config.update(use_cache=True, cache_implementation="static")
    model = TorchExportableModuleWithStaticCache(network, 1, CONTEXT).eval()
    calibration, held_out = (
        torch.tensor(tokenizer("\n\n".join(texts)).input_ids[: 2 * CONTEXT]).view(2, CONTEXT)
        for texts in models._texts(16)
    )
    calls = [call for tokens in calibration for call in chunks(tokens, CHUNK)]
    variants = {"decode": chunks(calibration[0], 1)[0]}

    options = {"example_kwargs": calls[0], "variants": variants, "calibration": calls}
    if "+int4" in target:
        options["precision"] = {"model.model.layers": tosakit.Precision(weight_bits=4)}

    start = cpu_seconds()
    program = tosakit.compile(model, (), target, whole=True, **options)
    decode = program.variants["decode"]
    return {
        "compile_seconds": cpu_seconds() - start,
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10,
        "file_mib": [len(d.tosa) >> 20 for d in (*program.delegates, *decode.delegates)],
        "float_perplexity": perplexity(model, held_out, CHUNK),
        "perplexity": perplexity(program, held_out, CHUNK),
        "perplexity_token_by_token": perplexity(program, held_out, 1),
        "eager_tokens_a_second": tokens_a_second(model, held_out[0]),
        "tokens_a_second": tokens_a_second(program, held_out[0]),
        "npu": [str(build) for build in (*program.npu, *decode.npu)],
    }


def minilm(target):
    """Calibrated at 64 tokens only."""
    workloads = {length: models.minilm(length) for length in (64, 16, 256)}
    model, example, calibration, _ = workloads[64]
    variants = {str(length): workloads[length].example_inputs for length in (16, 256)}
    program = tosakit.compile(model, example, target, variants=variants, calibration=calibration)
    return {length: program.evaluate(model, w.held_out).sqnr for length, w in workloads.items()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    measure = {"smollm2": smollm2, "minilm": minilm}[sys.argv[1]]
    with torch.no_grad():
        print(json.dumps(measure(sys.argv[2] if len(sys.argv) > 2 else "TOSA-1.0+INT"), indent=1))
