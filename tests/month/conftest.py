import pytest

pytest.register_assert_rewrite("tests.month.greenhouse", "tests.month.troubles")
