"""Encoding on a fast engine, held to the reference by probes, by routing and by checks of the input."""

import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson
import tokenizers
import xxhash

from tokenmill.options import check_option
from tokenmill.tokenizer import cache, engines
from tokenmill.tokenizer.definition import library_faults, reference_ids
from tokenmill.tokenizer.parity.probes import all_probes
from tokenmill.tokenizer.parity.sample import sample_ids
from tokenmill.tokenizer.parity.unicode import UnicodeMismatches
from tokenmill.tokenizer.texts import Texts, flatten, replace_rows
from tokenmill.tokenizer.types import EncodedTexts, EngineMismatch, EngineUnusable, Ids, Indices, Tokenizer
from tokenmill.tokenizer.vocabulary import facts

if TYPE_CHECKING:
    import pyarrow as pa

_SAMPLE_SHARE = 2048  # a batch's sample stops at one byte in so many,
_SAMPLE_MIN_BYTES = 4 << 10  # or at this size
_EXCERPT_BYTES = 16 << 10  # in a sample, a longer document is compared on this much
_EXCERPT_MARGIN = 16  # tokens at each end of an excerpt, which the cut may have changed

# The reference needs over a hundred times a document's size in memory, so a giant one is routed in pieces.
_GIANT_BYTES = 2 << 20
_PIECE_CHARACTERS = 64 << 10
_SEAM = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\w)")
_SEAM_CONTEXT = 512

_NONE = np.empty(0, np.int64)


def engine_names(tokenizer: Tokenizer, choice: str) -> list[str]:
    """Return the engines to try, fastest first."""
    check_option("engine", choice)
    known = facts(tokenizer)
    # How other models cut a word hangs on rounding and on whole graphemes, which no probe can settle.
    if choice != "auto" or not known.is_bpe:
        return ["reference"]
    return [*(name for name, engine in engines.ENGINES.items() if engine.is_for(known)), "reference"]


def _difference(got: Ids, expected: Ids) -> str:
    shared = min(len(got), len(expected))
    place = int(np.argmax(np.append(got[:shared] != expected[:shared], True)))
    near = slice(place, place + 4)
    return f"from token {place:,} on it gives {got[near].tolist()} for {expected[near].tolist()}"


class _ProvenEngine:
    """An engine that has passed the probes for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer, name: str, special_tokens: str) -> None:
        self._tokenizer, self._name, self._special_tokens = tokenizer, name, special_tokens
        versions = (engines.version(name), tokenizers.__version__, unicodedata.unidata_version)
        key = (tokenizer.content_hash, name, special_tokens, versions)
        verdict_name = cache.entry_name("verdict", key)
        verdict = cache.read(verdict_name)
        if verdict and (refusal := orjson.loads(verdict)):
            raise EngineUnusable(refusal)
        with library_faults(lambda message: EngineUnusable(f"it cannot load this tokenizer: {message}")):
            self.engine = engines.ENGINES[name](tokenizer, special_tokens)
        with library_faults(lambda message: EngineUnusable(f"it fails on a probe: {message}")):
            self.unicode_mismatches = UnicodeMismatches(cache.entry_name("disputes", key), self._differing)
            if verdict is None:
                refusal = self._probe()
                cache.write(verdict_name, orjson.dumps(refusal))
                if refusal:
                    raise EngineUnusable(refusal)

    def _differing(self, texts: list[str]) -> list[int]:
        ids, offsets = self.engine.encode(Texts.from_strings(texts), threads=1)
        expected = reference_ids(self._tokenizer, self._special_tokens, texts)
        return [
            index
            for index, row in enumerate(expected)
            if ids[offsets[index] : offsets[index + 1]].tobytes() != row.tobytes()
        ]

    def _probe(self) -> str | None:
        """Return why the engine cannot be used, if so."""
        if common := re.search("[ -~\n]", self.unicode_mismatches.ascii()):
            return f"it disagrees with the reference on the character {common[0]!r}"
        probes = all_probes(self._tokenizer)
        failed = [probes[index] for index in self._differing(probes)]
        # A probe is excused by a known Unicode mismatch only if it passes without those characters.
        characters = sorted(set("".join(failed)))
        mismatched = {
            ord(characters[index]): None
            for index in self.unicode_mismatches.find(Texts.from_strings(characters))
        }
        failed = [text.translate(mismatched) for text in failed]
        for index in self._differing(failed) if failed else ():
            return f"it disagrees with the reference on the probe {failed[index][:60]!a}"
        return None


_prove = cache.per_process(_ProvenEngine)


class Encoder:
    """Gives the reference's ids, with no separator and no BOS. Many threads may call it at once."""

    def __init__(
        self, tokenizer: Tokenizer, engine: str, special_tokens: str, check: str, threads: int
    ) -> None:
        self.engine = engine
        self._tokenizer, self._special_tokens = tokenizer, special_tokens
        self._check, self._threads = check, threads
        self._fast = None if engine == "reference" else _prove(tokenizer, engine, special_tokens)

    def encode(self, texts: "pa.LargeStringArray") -> EncodedTexts:
        batch = Texts.from_arrow(texts)
        if self._fast is None or not len(batch):
            rows = self._reference(*map(batch.string, range(len(batch))))
            return EncodedTexts(*flatten(rows), checked=_NONE, routed=np.arange(len(batch)))
        with library_faults(
            lambda message: EngineMismatch(self.engine, 0, f"it failed on a batch: {message}")
        ):
            routed = self._fast.unicode_mismatches.find(batch)
            ids, offsets = self._fast.engine.encode(batch, self._threads)
        candidates = np.delete(np.arange(len(batch)), routed)
        checked = candidates if self._check == "full" else _sample(batch, candidates)
        for index in checked.tolist():
            self._compare(batch, index, ids[offsets[index] : offsets[index + 1]])
        if len(routed):
            ids, offsets = replace_rows(
                ids, offsets, {index: self._route(batch, index) for index in routed.tolist()}
            )
        return EncodedTexts(ids, offsets, checked, routed)

    def _reference(self, *texts: str) -> list[Ids]:
        return reference_ids(self._tokenizer, self._special_tokens, list(texts))

    def _expected(self, text: str) -> Ids:
        return sample_ids(self._tokenizer, self._special_tokens, [text])[0]

    def _compare(self, batch: Texts, index: int, got: Ids) -> None:
        document = batch.document(index)
        if self._check == "sample" and len(document) > _EXCERPT_BYTES:
            anywhere = xxhash.xxh3_64_intdigest(document[:256].data) % (len(document) - _EXCERPT_BYTES)
            # The cut itself may change the ids, as in a long run of digits. Then the start is tried,
            # and only the whole document can show that the engine is wrong.
            for start in (anywhere, 0):
                excerpt = self._expected(str(document[start:][:_EXCERPT_BYTES].data, "utf-8", "ignore"))
                inner = excerpt[_EXCERPT_MARGIN:-_EXCERPT_MARGIN]
                if len(inner) and inner.tobytes() in got.tobytes():
                    return
        expected = self._expected(batch.string(index))
        if not np.array_equal(got, expected):
            raise EngineMismatch(self.engine, index, _difference(got, expected))

    def _route(self, batch: Texts, index: int) -> Ids:
        text = batch.string(index)
        is_whole = self._check == "full" or len(batch.document(index)) <= _GIANT_BYTES
        pieces = [text] if is_whole else _cut_at_seams(text, self._reference)
        return flatten(self._reference(*pieces))[0]


def _sample(batch: Texts, candidates: Indices) -> Indices:
    """Return at least one of the `candidates`, drawn by the batch's content alone."""
    if not len(candidates):
        return _NONE
    seed = xxhash.xxh3_64_intdigest(batch.offsets.tobytes() + batch.data[:4096].tobytes())
    # Steps of the golden ratio spread any number of draws evenly.
    steps = (seed / 2**64 + np.arange(64) * 0.6180339887498949) % 1
    drawn = np.array(list(dict.fromkeys(candidates[(steps * len(candidates)).astype(int)].tolist())))
    costs = np.minimum(batch.offsets[drawn + 1] - batch.offsets[drawn], _EXCERPT_BYTES)
    budget = max(len(batch.data) // _SAMPLE_SHARE, _SAMPLE_MIN_BYTES)
    return np.sort(drawn[np.cumsum(costs) - costs < budget])


def _cut_at_seams(text: str, encode: Callable[..., list[Ids]]) -> Iterator[str]:
    """Cut between words, and only where `encode` gives the text around the cut the same ids as uncut."""
    start, position = 0, _PIECE_CHARACTERS
    while seam := _SEAM.search(text, position):
        cut = seam.start()
        before, after = text[cut - _SEAM_CONTEXT : cut], text[cut : cut + _SEAM_CONTEXT]
        whole, *halves = encode(before + after, before, after)
        if np.array_equal(whole, np.concatenate(halves)):
            yield text[start:cut]
            start = cut
        position = cut + _PIECE_CHARACTERS
    yield text[start:]


def open_encoder(
    tokenizer: Tokenizer, engine: str, *, special_tokens: str, check: str, threads: int
) -> Encoder:
    """Return an encoder.

    Cheap after the first call in a process. Raises EngineUnusable if the engine cannot be trusted.
    """
    check_option("special_tokens", special_tokens)
    check_option("check", check)
    return Encoder(tokenizer, engine, special_tokens, check, threads)


def provenance(tokenizer: Tokenizer, engine: str) -> dict[str, Any]:
    """Say which engine ran and what it was compared with, for the manifest."""
    if tokenizer.bundled:
        source = f"a file derived from {tokenizer.bundled} in splintr-rs {engines.version('splintr')}"
        proves = (
            "The ids are those of the derived file, which agrees with splintr on the probes. "
            "The model's own tokenizer.json was not compared."
        )
    else:
        source = f"the tokenizer.json of {tokenizer.name}"
        proves = "The ids are those of that file."
    record = {
        "engine": engine,
        "engine_version": engines.version(engine),
        "reference": f"tokenizers {tokenizers.__version__} on {source}",
        "reference_is_derived": tokenizer.bundled is not None,
        "reference_proves": proves,
        "revision": tokenizer.revision,
    }
    if engine == "reference":
        return record
    return record | {
        "probes": "Equal ids on fixed texts, on every added token and on a sample of the vocabulary.",
        "routed_characters": (
            "Each character of the input was compared in several contexts. The reference encoded "
            f"the documents with one that differed or that Unicode {unicodedata.unidata_version} lacks."
        ),
    }
