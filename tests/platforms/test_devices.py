from pathlib import Path

import pytest
from torch.utils import backend_registration

from tests.helpers import ROOT, python


@pytest.mark.slow
@pytest.mark.skipif(
    not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this PyTorch lacks the experimental API for a device written in Python",
)
def test_every_head_and_command_on_a_stand_in_accelerator():
    tests = sorted(Path(__file__).parent.glob("on_accelerator*.py"))
    python("-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *tests, cwd=ROOT)
