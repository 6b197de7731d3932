"""Answer a question with SmolLM2-135M, which runs from two int8 TOSA files over one cache.

Usage: python examples/smollm.py [QUESTION] [TARGET]

Needs the `bench` extra, and about 4 GB of memory.
"""

import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

import tosakit

NAME, CONTEXT, CHUNK = "HuggingFaceTB/SmolLM2-135M-Instruct", 256, 32
question = sys.argv[1] if len(sys.argv) > 1 else "What is the capital of France?"
target = sys.argv[2] if len(sys.argv) > 2 else "TOSA-1.0+INT"

tokenizer = AutoTokenizer.from_pretrained(NAME)
network = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).eval()
network.generation_config.update(use_cache=True, cache_implementation="static")
model = TorchExportableModuleWithStaticCache(network, batch_size=1, max_cache_len=CONTEXT).eval()


def chat(text):
    messages = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def call(tokens, start, length):
    positions = torch.arange(start, start + length)
    return {"input_ids": torch.tensor(tokens)[None, positions], "cache_position": positions}


# Each text fills the cache once. A real project calibrates on conversations of its own.
texts = [chat(" ".join(topics[name].split()[:CONTEXT])) for name in ("objects", "execmodel")]
calibration = [call(text, at, CHUNK) for text in texts for at in range(0, CONTEXT, CHUNK)]
program = tosakit.compile(
    model,
    target=target,
    example_kwargs=calibration[0],
    variants={"decode": call(texts[0], 0, 1)},
    calibration=calibration,
)

tokens, fed = chat(question), 0
prompt_length = len(tokens)
while len(tokens) < CONTEXT and tokens[-1] != tokenizer.eos_token_id:
    length = CHUNK if len(tokens) - fed >= CHUNK else 1
    logits = program(**call(tokens, fed, length))  # The shape chooses the variant.
    fed += length
    if fed == len(tokens):
        tokens.append(int(logits[0, -1].argmax()))
print(tokenizer.decode(tokens[prompt_length:], skip_special_tokens=True))
