"""Classify photos with a pretrained ResNet-18 that runs from an int8 TOSA file.

Usage: python examples/resnet18.py [TARGET]

Needs the `bench` extra. With tosa-tools installed, Arm's reference model runs the file too.
It leaves the program in resnet18/, its report in resnet18.html, and each photo as an .npy file.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from skimage import data
from transformers import ResNetForImageClassification

import tosakit
from tosa_ref import arm

MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
DEVIATION = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)


def prepared(photo):
    image = torch.tensor(photo).permute(2, 0, 1)[None] / 255
    image = torch.nn.functional.interpolate(image, (224, 224), mode="bilinear", antialias=True)
    return (image - MEAN) / DEVIATION


model = ResNetForImageClassification.from_pretrained("microsoft/resnet-18").eval()
# A real project calibrates on a few dozen samples of its own data.
photos = [data.astronaut(), data.rocket(), data.immunohistochemistry(), data.stereo_motorcycle()[0]]
calibration = [(prepared(photo),) for photo in photos]

target = sys.argv[1] if len(sys.argv) > 1 else "TOSA-1.0+INT"
program = tosakit.compile(model, calibration[0], target, calibration=calibration)
print(program)
Path("resnet18.html").write_text(program.html(), encoding="utf-8")
program.save("resnet18")

for name, photo in {"cat": data.chelsea(), "coffee": data.coffee()}.items():
    image = prepared(photo)
    np.save(f"{name}.npy", image.numpy())
    scores = {"PyTorch": model(image).logits, "TOSA": program(image).logits}
    if arm.available() and program.target.version == "1.0":
        (inputs,) = program.delegate_inputs(image)
        (scores["Arm's model"],) = arm.run_reference_model(
            program.delegates[0].tosa, inputs
        ).values()
    for runtime, logits in scores.items():
        print(f"{name}, {runtime}: {model.config.id2label[int(logits.argmax())]}")
