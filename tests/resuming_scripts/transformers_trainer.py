"""A Trainer with `save_steps`, which resumes as the library's example scripts do."""

import transformers
from common import STEP_COUNT, begin_step, parse_arguments, write_result
from transformers.trainer_utils import get_last_checkpoint


class StepCallback(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        begin_step(arguments, state.global_step + 1)


arguments = parse_arguments()
transformers.set_seed(0)
sizes = {"n_layer": 1, "n_head": 1, "n_embd": 8, "n_positions": 8, "bos_token_id": 0, "eos_token_id": 0}
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=64, **sizes))
samples = [dict.fromkeys(("input_ids", "labels"), (i, i * 7 % 64, 5)) for i in range(64)]
training_arguments = transformers.TrainingArguments(
    str(arguments.checkpoint_dir),
    per_device_train_batch_size=2,
    max_steps=STEP_COUNT,
    save_steps=4,
    save_total_limit=1,
    report_to="none",
    disable_tqdm=True,
)
trainer = transformers.Trainer(model, training_arguments, train_dataset=samples, callbacks=[StepCallback()])
trainer.train(resume_from_checkpoint=get_last_checkpoint(arguments.checkpoint_dir) if arguments.resume else None)
write_result(arguments, model)
