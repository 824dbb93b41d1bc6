import resource

import pytest
from programs import run_python

pytest.importorskip("flytekit")


@pytest.mark.parametrize(("rank_count", "max_socket_count"), [(3, 4), pytest.param(16, 8, marks=pytest.mark.thorough)])
def test_trainings_share_a_few_connections(tmp_path, rank_count, max_socket_count):
    code = f"""
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
from tasks import common, stores
print(*common.with_topology(stores.measure_descriptors, "1x{rank_count}")(directory={str(tmp_path)!r}))
"""
    descriptor_growth, thread_growth, socket_count, limit = map(int, run_python(code).splitlines()[-1].split())
    assert (descriptor_growth, thread_growth) == (0, 0)
    assert socket_count <= max_socket_count
    assert limit == min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 1 << 16)
