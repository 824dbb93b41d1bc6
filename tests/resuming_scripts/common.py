"""What the scripts share. None of them imports the plugin."""

import argparse
import hashlib
import os
import time
from pathlib import Path

import torch

STEP_COUNT = 12


def parse_arguments():
    parser = argparse.ArgumentParser()
    parser.add_argument("--checkpoint-dir", type=Path)
    parser.add_argument("--control-dir", type=Path)
    parser.add_argument("--resume", action="store_true")
    return parser.parse_args()


def begin_step(arguments, step):
    """Step 10 is slow: it lasts until the test creates a file."""
    print(f"step {step};")
    while step == 10 and not (arguments.control_dir / "go").exists():
        with (arguments.checkpoint_dir / f"progress-{os.environ['RANK']}").open("a") as log:
            print("waiting", file=log)
        time.sleep(0.02)


def write_result(arguments, model):
    digest = hashlib.sha256(b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values()))
    (arguments.control_dir / f"result-{os.environ['RANK']}").write_text(digest.hexdigest())


def make_batch(step):
    return torch.randn(4, 4, generator=torch.Generator().manual_seed(100 * step + int(os.environ["RANK"])))
