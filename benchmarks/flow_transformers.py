"""The transformers work as a Flyte task, in a module that imports its library at the top, as a user's does."""

from contenders import main, make_task_config
from flytekit import task
from transformers import BertModel  # noqa: F401
from work import run_work


@task(task_config=make_task_config())
def train() -> int:
    run_work()
    return 1


if __name__ == "__main__":
    main(train)
