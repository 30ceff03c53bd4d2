import pytest

from pronk.server.catalog import NotFoundError
from pronk.server.dialects.history import History


def test_the_oldest_conversations_are_forgotten():
    history, messages = History(max_characters=3000), [{"role": "user", "content": "x" * 1000}]
    for name in "abc":
        history.keep(name, messages)
    assert history.recall("b") == history.recall("c") == messages
    with pytest.raises(NotFoundError):
        history.recall("a")
