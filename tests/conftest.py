import pytest
import torch

pytest.register_assert_rewrite("tests.support")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)
