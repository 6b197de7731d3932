"""Take a pretrained MobileNetV3 all the way to the files for an Ethos-U85.

Run `make examples` once, and then, in the clone: .venv/bin/python -m examples.mobilenet_v3
"""

from pathlib import Path

import tosakit
from benchmarks import models

# The model is timm's, and the images are crops of sample photos. Use your own in their place.
model, example, calibration, test_images = models.build("mobilenet_v3")

program = tosakit.compile(model, example, "ethos-u85-256", calibration=calibration)
print(program)

print("On images that calibration did not see:", program.evaluate(model, test_images))

slowest = max(program.npu[0].layers, key=lambda layer: layer.cycles)
print(f"The slowest layer is {slowest.name}, with {slowest.cycles:,} cycles.")

out = Path("out")
program.save(out / "mobilenet_v3")
program.to_pte(out / "mobilenet_v3.pte")
program.to_c(out / "firmware", name="mobilenet_v3")
(out / "mobilenet_v3.html").write_text(program.html(), encoding="utf-8")
print(f"Wrote the program, a .pte file, C files and a report in {out}/")
