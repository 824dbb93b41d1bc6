"""Fine-tune a small Hugging Face encoder to tell questions from statements, on sentences made from templates.

pyflyte run examples/finetune.py finetune --epochs 2
"""

import itertools

from flytekit import FlyteDirectory, Resources, task
from transformers import AutoModelForSequenceClassification, AutoTokenizer, Trainer, TrainingArguments, set_seed

from flytekitplugins.pytorch import PyTorch, output_folder, resumable

SUBJECTS = ("the model", "this job", "our cluster", "the data set", "that node", "the report", "my code", "the test")
STATES = ("ready", "slow", "broken", "finished", "too large", "running")


def make_sentences():
    for subject, state in itertools.product(SUBJECTS, STATES):
        yield f"{subject} is {state}.", 0
        yield f"is {subject} {state}?", 1


@task(task_config=PyTorch(nproc_per_node=2, max_restarts=2), retries=2, requests=Resources(cpu="2", mem="4Gi"))
def finetune(
    model_name: str = "sentence-transformers/all-MiniLM-L6-v2", epochs: int = 2
) -> tuple[float, FlyteDirectory]:
    set_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    samples = [{**tokenizer(text), "label": label} for text, label in make_sentences()]
    trainer = Trainer(
        AutoModelForSequenceClassification.from_pretrained(model_name, num_labels=2),
        TrainingArguments(
            str(output_folder()),
            num_train_epochs=epochs,
            learning_rate=1e-4,
            per_device_train_batch_size=4,
            save_strategy="no",
            report_to="none",
        ),
        train_dataset=samples[:72],
        eval_dataset=samples[72:],
        processing_class=tokenizer,
        compute_metrics=lambda p: {"accuracy": (p.predictions.argmax(1) == p.label_ids).mean()},
    )
    resumable(trainer).train()
    trainer.save_model()
    return float(trainer.evaluate()["eval_accuracy"]), FlyteDirectory(str(output_folder()))
