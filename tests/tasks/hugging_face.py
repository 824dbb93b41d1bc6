import os

from flytekit import task

from flytekitplugins.pytorch import PyTorch, process_group

from .common import all_gather_json


@task(task_config=PyTorch())
def gather_with_accelerate() -> int:
    import torch
    from accelerate import Accelerator

    return len(Accelerator(cpu=True).gather(torch.ones(1)))


@task(task_config=PyTorch())
def describe_hugging_face_world() -> str:
    from accelerate import Accelerator
    from transformers import TrainingArguments

    accelerator = Accelerator()
    state = [accelerator.num_processes, accelerator.is_main_process, accelerator.is_local_main_process]
    arguments = TrainingArguments(os.devnull, report_to="none")
    with process_group():
        return all_gather_json(
            [state, [arguments.world_size, arguments.process_index == 0, arguments.local_process_index == 0]]
        )
