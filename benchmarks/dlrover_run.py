"""`dlrover-run`, which starts its master without an argument that torch 2.16 requires."""

from functools import partial

from dlrover.trainer.torch import elastic_run

elastic_run.SubprocessHandler = partial(elastic_run.SubprocessHandler, numa_options=None)
elastic_run.main()
