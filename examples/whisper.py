"""Transcribe English speech with whisper-tiny, in integers and with a cached decoder.

Usage: python examples/whisper.py SPEECH.wav [CALIBRATION.wav ...]

Needs the `bench` extra. Only a file's first 30 seconds are heard. Without other files to
calibrate on, it calibrates on the speech itself.
"""

import sys

import torch
from scipy.io import wavfile
from scipy.signal import resample_poly
from transformers import (
    EncoderDecoderCache,
    StaticCache,
    WhisperForConditionalGeneration,
    WhisperProcessor,
)

import tosakit

NAME, CONTEXT, FRAMES, RATE = "openai/whisper-tiny", 128, 1500, 16000
processor = WhisperProcessor.from_pretrained(NAME)
PROMPT = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]


class Whisper(torch.nn.Module):
    """A call with sound encodes it and starts a transcript. Later calls read it from the cache."""

    def __init__(self):
        super().__init__()
        self.net = WhisperForConditionalGeneration.from_pretrained(NAME, dtype=torch.float32).eval()
        config = self.net.config
        heads = config.decoder_attention_heads
        caches = [StaticCache(config, max_cache_len=length) for length in (CONTEXT, FRAMES)]
        for cache in caches:
            cache.early_initialization(1, heads, config.d_model // heads, torch.float32, "cpu")
        self.cache = EncoderDecoderCache(*caches)

    def forward(self, tokens, sound=None):
        if sound is not None:
            self.cache.reset()
        self.cache.is_updated = dict.fromkeys(self.cache.is_updated, sound is None)
        heard = tokens if sound is None else self.net.model.encoder(sound).last_hidden_state
        hidden = self.net.model.decoder(tokens, None, heard, self.cache).last_hidden_state
        return self.net.proj_out(hidden[0, -1])


@torch.no_grad()
def transcribe(run, path):
    """The text of a file, and the calls that gave it."""
    rate, samples = wavfile.read(path)
    samples = resample_poly(samples.reshape(len(samples), -1).mean(1), RATE, rate)
    samples = (samples - samples.mean()) / max(abs(samples - samples.mean()).max(), 1e-9)
    sound = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
    calls, tokens = [(torch.tensor([processor.tokenizer.convert_tokens_to_ids(PROMPT)]), sound)], []
    while len(PROMPT) + len(tokens) < CONTEXT:
        tokens.append(int(run(*calls[-1]).argmax()))
        if tokens[-1] == processor.tokenizer.eos_token_id:
            break
        calls.append((torch.tensor([tokens[-1:]]),))
    return processor.decode(tokens, skip_special_tokens=True).strip(), calls


if __name__ == "__main__":
    model, speech = Whisper(), sys.argv[1]
    calls = [call for path in sys.argv[2:] or [speech] for call in transcribe(model, path)[1]]
    variants = {"decode": (torch.tensor([[0]]),)}
    program = tosakit.compile(model, calls[0], "TOSA-1.0+INT", variants=variants, calibration=calls)
    print("PyTorch:", transcribe(model, speech)[0])
    print("TOSA:   ", transcribe(program, speech)[0])
