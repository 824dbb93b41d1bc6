"""Import, define and serialize 200 tasks."""

from collections import OrderedDict

from contenders import make_config
from flytekit import task
from flytekit.configuration import ImageConfig, SerializationSettings
from flytekit.tools.translator import get_serializable


def train(epochs: int) -> float:
    return 1.0


settings = SerializationSettings(ImageConfig.from_images("train:1"))
for _ in range(200):
    get_serializable(OrderedDict(), settings, task(task_config=make_config(nodes=2))(train))
