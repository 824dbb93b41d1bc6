"""All ranks call accelerate's `save_state`, and the newest directory is resumed from."""

import os

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from common import STEP_COUNT, begin_step, make_batch, parse_arguments, write_result

arguments, accelerator = parse_arguments(), Accelerator()
set_seed(0, device_specific=True)
model = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(4, 1))
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
start_step = 0
if arguments.resume and (directories := sorted(arguments.checkpoint_dir.glob("step_*"))):
    accelerator.load_state(str(directories[-1]))
    start_step = int(directories[-1].name.removeprefix("step_"))
for step in range(start_step + 1, STEP_COUNT + 1):
    begin_step(arguments, step)
    accelerator.backward(model(make_batch(step)).square().mean())
    optimizer.step()
    optimizer.zero_grad()
    if step % 4 == 0:
        accelerator.save_state(os.path.join(arguments.checkpoint_dir, f"step_{step:02}"))
write_result(arguments, model)
