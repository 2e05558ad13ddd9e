"""Every template that TRL ships, with ten conversations each."""

import pytest
from support.sweep import CONVERSATIONS, TEMPLATES, WORD, faults, peer_text, render, trained_text

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("markers_are_text", [False, True])
def test_no_mask_is_wrong_and_few_conversations_are_refused(markers_are_text):
    wrong, refused, accepted = [], [], 0
    for path in TEMPLATES:
        for name, record in CONVERSATIONS.items():
            pieces = render(path, record, markers_are_text=markers_are_text)
            if not isinstance(pieces, str):
                accepted += 1
                wrong += [(path.stem, name, fault) for fault in faults(path, record, *pieces)]
            elif peer_text(path, record) is not None:
                refused.append((path.stem, name, pieces))
    assert wrong == []
    assert accepted > 1000 and len(refused) < 0.04 * (accepted + len(refused)), refused[:10]


def test_each_trains_no_word_twice_and_loses_none_that_assistant_trains():
    for path in TEMPLATES:
        for name in ("reasoning", "inline reasoning", "text and call"):
            each, usual = (render(path, CONVERSATIONS[name], train_on) for train_on in ("each", "assistant"))
            if not isinstance(each, str) and not isinstance(usual, str):
                words = [{word[0] for word in WORD.finditer(trained_text(piece))} for piece in each]
                trained = set().union(*words)
                assert len(trained) == sum(map(len, words)), (path.stem, name)
                assert trained >= {word[0] for word in WORD.finditer(trained_text(usual[0]))}, (
                    path.stem,
                    name,
                )
                assert not any(word.startswith(("ask", "got", "schema")) for word in trained), (
                    path.stem,
                    name,
                )
