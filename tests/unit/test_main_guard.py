import ast

import pytest

from flytekitplugins.pytorch.rank.importing import is_main_guard


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('__name__ == "__main__"', True),
        ('"__main__" == __name__', True),
        ('__name__ != "__main__"', True),
        ('__name__ in ("__main__", "train")', True),
        ("cls.__module__ == __name__", False),
        ('cls.__module__ == "__main__"', False),
        ("__name__ in sys.modules", False),
        ('sys.modules[__name__].role == "__main__"', False),
    ],
)
def test_only_the_main_guard_is_rewritten(source, expected):
    assert is_main_guard(ast.parse(source, mode="eval").body) is expected
