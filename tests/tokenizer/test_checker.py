import psutil
from support.pipeline import gpt2

from tokenmill import tokenizer as tokenizers
from tokenmill.tokenizer.parity import sample as checker


def test_a_child_answers_as_the_reference_and_its_death_changes_nothing(monkeypatch):
    tokenizer, before, here, real = (
        tokenizers.load(gpt2()),
        set(psutil.Process().children()),
        [],
        checker.reference_ids,
    )
    monkeypatch.setattr(checker, "reference_ids", lambda *arguments: here.append(1) or real(*arguments))

    def ids():
        return checker.sample_ids(tokenizer, "parse", ["Hello world"])[0].tolist()

    with tokenizers.reference_in_child(tokenizer, "parse", threads=2):
        (child,) = set(psutil.Process().children()) - before
        assert (ids(), here) == ([15496, 995], [])
        child.kill()
        assert (ids(), here) == ([15496, 995], [1])
    assert not child.is_running()
