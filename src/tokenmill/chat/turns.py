"""Which markers bound the assistant's turns, worked out once for each shape on its rendered skeleton."""

import re
from dataclasses import dataclass, field

from tokenmill.chat.markers import DefeatedError, Markers
from tokenmill.chat.shapes import Kind, Slot


@dataclass
class Turn:
    """It runs from the end of one landmark to the end of another. Landmarks are counted from 0."""

    opener: int
    closer: int | None = None  # None: it runs to the end of the text
    messages: set[int] = field(default_factory=set)


def find_turns(
    landmarks: list[re.Match[str]], slots: list[Slot], assistant: set[int], markers: Markers
) -> list[Turn]:
    """Every slot of the assistant's messages lies in a turn and no other slot does, or this raises."""
    events: list[tuple[int, int | Slot]] = [(match.start(), at) for at, match in enumerate(landmarks)]
    events += [(found.start, found) for found in slots]
    turns: list[Turn] = []
    current: Turn | None = None  # the latest turn, until someone else's data follows it
    opener: int | None = None  # the latest since any data
    for _, event in sorted(events, key=lambda event: event[0]):
        if not isinstance(event, Slot):
            word = landmarks[event][0]
            closes = word in markers.closers or (markers.open_ended and word == markers.opener)
            if closes and current and current.closer is None:
                current.closer = event
            if word in (markers.opener, markers.resumer):
                opener = event
            elif closes:
                opener = None
            continue
        if event.kind == Kind.TOOL or event.message not in assistant:
            if current and current.closer is None:
                raise DefeatedError("it puts other text in the assistant's turn, or does not end that turn")
            current = None
        elif current and (event.message in current.messages or (current.closer is None and opener is None)):
            current.closer = None  # a model that writes a message in several blocks writes what is between
            current.messages.add(event.message)
        elif opener is None or (current and current.closer is None):
            raise DefeatedError(f"it does not mark where message {event.message + 1} begins")
        else:
            current = Turn(opener, messages={event.message})
            turns.append(current)
        opener = None
    if current and current.closer is None and not markers.open_ended:
        raise DefeatedError("it does not end the assistant's last turn as it ends the others")
    return turns
