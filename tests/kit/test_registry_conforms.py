"""To register a block is to test it: built-ins and installed plugins, with no exemption."""

import pytest

import fgblocks
from fgblocks.testing import check_block
from fgblocks.testing.runner import CHECKS

SPECS = [*fgblocks.list_blocks(), "concat(avg,cas+max)+l2", "each(linear(dim=4))+ghostvlad"]


@pytest.mark.parametrize("spec", SPECS)
def test_block(spec):
    check_block(spec, skip=["compile"])


@pytest.mark.slow
@pytest.mark.parametrize("spec", SPECS)
def test_block_compiles(spec):
    check_block(spec, skip=set(CHECKS) - {"compile"})
