"""Rank 0 saves one file, periodically and on SIGTERM."""

import signal
import sys

import torch
import torch.distributed as dist
from common import STEP_COUNT, begin_step, make_batch, parse_arguments, write_result

arguments, signals = parse_arguments(), []
signal.signal(signal.SIGTERM, lambda *_: signals.append(True) or (arguments.control_dir / "go").touch())
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer, path, start_step = torch.optim.Adam(model.parameters()), arguments.checkpoint_dir / "last.pt", 0
if arguments.resume and path.exists():
    checkpoint = torch.load(path)
    model.load_state_dict(checkpoint["model"])
    optimizer.load_state_dict(checkpoint["optimizer"])
    start_step = checkpoint["step"]
parallel_model = torch.nn.parallel.DistributedDataParallel(model)
for step in range(start_step + 1, STEP_COUNT + 1):
    begin_step(arguments, step)
    optimizer.zero_grad()
    parallel_model(make_batch(step)).square().mean().backward()
    optimizer.step()
    dist.all_reduce(stop := torch.tensor(len(signals)))
    if dist.get_rank() == 0 and (step % 4 == 0 or stop):
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, path)
    if stop:
        sys.exit(143)
write_result(arguments, model)
