import doctest

import pytest

from agpt_core.text import corpus, options, tokenizers


@pytest.mark.parametrize("module", [corpus, options, tokenizers], ids=lambda m: m.__name__)
def test_the_examples_give_what_they_show(module):
    result = doctest.testmod(module)
    assert result.attempted
    assert not result.failed
