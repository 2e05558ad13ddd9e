"""A conversation to its text and the spans of that text to train on, in one render.

No message is searched for in the text, since templates trim and rewrite messages and answers repeat
questions. The landmarks are found instead: control tokens and turn markers, which the user's data cannot
supply. They must be just those of the rendered skeleton, where it is known which of them bound a turn.
"""

import re
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from tokenmill.chat.capabilities import ASSISTANT, USER, adapt, learn_capabilities
from tokenmill.chat.injection import any_of, render_apart, user_text
from tokenmill.chat.markers import UnmaskableError, find_turns, learn_markers
from tokenmill.chat.records import Conversation
from tokenmill.chat.sandbox import RefusedError, Template
from tokenmill.chat.skeleton import ConversationShape, MessageShape, SlotKind, find_slots, shape_of, skeleton
from tokenmill.sources.shapes import BadRecord


class Rendered(NamedTuple):
    text: str
    own: str  # as long as `text`, but the control tokens in it are only those that the template wrote
    spans: list[tuple[int, int]]  # in characters
    trains_separator: bool
    reasoning_dropped: int = 0
    messages_dropped: int = 0


class _Plan(NamedTuple):
    landmarks: list[str]
    turns: list[tuple[int, int | None]]  # those to train: the opener's and the closer's place in `landmarks`
    reasoning_dropped: int
    messages_dropped: int


class Renderer:
    """Thread-safe. Making one raises DefeatedError or RefusedError where the template is unusable."""

    def __init__(
        self, template: Template, control: frozenset[str], stops: frozenset[str], train_on: str
    ) -> None:
        self._template, self._train_on = template, train_on
        self._plan = lru_cache(maxsize=4096)(self._make_plan)
        plain = ConversationShape((USER, ASSISTANT), 1 if template.needs_tools else None)
        template.render(skeleton(plain))
        self._capabilities = learn_capabilities(template)
        self.control = re.compile(any_of(control))
        self._markers = None
        injections, landmarks = any_of(control, cut_short=True), control
        if train_on != "all":
            self._markers = markers = learn_markers(template, self._capabilities, self.control, stops)
            landmarks = (control - markers.varying) | markers.words
            if as_text := {word.strip() for word in markers.words if not self.control.search(word)}:
                injections += "|" + any_of(as_text)
        self._injections, self._landmarks = re.compile(injections), re.compile(f"({any_of(landmarks)})")
        self._plan(ConversationShape(plain.messages * 3, plain.tools))

    def render(self, conversation: Conversation) -> Rendered:
        adapt(conversation, self._capabilities)
        text, own = self._render(conversation)
        try:
            plan = self._plan(shape_of(conversation))
            spans = self._find_spans(own, plan)
        except UnmaskableError as error:
            raise BadRecord(
                f"the assistant's part of it cannot be found for certain with this chat template: {error}. "
                "Change the record, choose another --chat-template, or use --train-on all"
            ) from None
        ends_open = self._markers is None or (bool(plan.turns) and plan.turns[-1][1] is None)
        return Rendered(text, own, spans, ends_open, plan.reasoning_dropped, plan.messages_dropped)

    def _render(self, conversation: Conversation) -> tuple[str, str]:
        data = user_text(conversation)
        if not self._injections.search(data):
            text = self._template.render(conversation, len(data))
            return text, text
        text, own = render_apart(self._template, conversation, self._injections, len(data))
        if not self.control.search(data) and text != self._template.render(conversation, len(data)):
            raise BadRecord(
                "it spells one of the chat template's markers, and the template rewrites that text. "
                "Change the record, or choose another --chat-template"
            )
        return text, own

    def _find_spans(self, text: str, plan: _Plan) -> list[tuple[int, int]]:
        if self._markers is None:
            return [(0, len(text))]
        pieces = self._landmarks.split(text)
        if pieces[1::2] != plan.landmarks:
            raise UnmaskableError("the turns that it writes depend on what the messages say")
        ends = list(accumulate(map(len, pieces)))[1::2]
        prefill, spans = self._markers.prefill, []
        for opener, closer in plan.turns:
            start = ends[opener]
            if prefill and text.startswith(prefill, start):
                start += len(prefill)
            spans.append((start, len(text) if closer is None else ends[closer]))
        return spans

    def _make_plan(self, shape: ConversationShape) -> _Plan:
        messages = [MessageShape(*fields) for fields in shape.messages]
        assistant = {index for index, message in enumerate(messages) if message.role == "assistant"}
        filled = [self._with_slot(message) for message in messages]
        try:
            _, text = self._render(skeleton(ConversationShape(tuple(filled), shape.tools)))
        except RefusedError:
            raise UnmaskableError("it refuses other conversations of the same shape") from None
        slots = find_slots(text)
        landmarks = list(self._landmarks.finditer(text))
        turns = find_turns(landmarks, slots, assistant, self._markers) if self._markers else []
        wanted = {index for index in assistant if messages[index].wanted}
        if self._train_on == "last":
            wanted &= {max(assistant, default=0)}
        given = {found[:2] for found in find_slots(repr(skeleton(shape).messages))}
        dropped = given - {found[:2] for found in slots}
        return _Plan(
            [match[0] for match in landmarks],
            [(turn.opener, turn.closer) for turn in turns if turn.messages & wanted],
            sum(kind == SlotKind.REASONING for _, kind in dropped),
            len({message for message, kind in dropped if kind != SlotKind.REASONING}),
        )

    def _with_slot(self, message: MessageShape) -> MessageShape:
        """Give a message some text if it has none.

        An empty answer is still a turn, so its skeleton needs a slot to be found by.
        """
        if message.role != "assistant" or (message.calls and self._capabilities.arguments):
            return message
        if isinstance(message.content, tuple):
            is_blank = not "".join(message.content).strip()
            return message._replace(content=("text", *message.content[1:])) if is_blank else message
        return message if (message.content or "").strip() else message._replace(content="text")
