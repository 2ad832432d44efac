"""An answer's text, as the grammar and the parser of one format see it."""

import msgspec
import numpy as np
from msgspec.structs import replace

from heddle.api.engine.types import whole_calls
from heddle.api.outputs.processor import parser_for
from heddle.api.structured.grammar import argument_types, write_grammar
from heddle.core.sampling.grammar import GrammarMatcher, byte_token_table


class Checker:
    def __init__(self, answer_format, token_table=None, end=0xFE):
        """No text has the byte 0xFE."""
        self.grammar = (token_table or byte_token_table()).compile(write_grammar(answer_format))
        self.format = replace(answer_format, argument_types=argument_types(answer_format))
        self.end = end

    def allows(self, text, whole=True):
        """Whether the masks let the text or the tokens through, and then let a `whole` one end."""
        matcher = GrammarMatcher(self.grammar, frozenset([self.end]))
        for token in [*(text.encode() if isinstance(text, str) else text), *[self.end] * whole]:
            if not matcher.mask()[token // 32] >> token % 32 & 1:
                return False
            matcher.accept(token)
        return True

    def read(self, pieces):
        return read(self.format, pieces)

    def turn(self, text):
        """What the text reads as, with each call's arguments decoded. A letter at a time, it has to read the same."""
        reasoning, answer, calls = self.read([text])
        assert self.read(text) == (reasoning, answer, calls), text
        return reasoning, answer, [(name, msgspec.json.decode(arguments)) for name, arguments in calls]


def read(answer_format, pieces):
    """The reasoning, the text, and each finished call's name and arguments."""
    parser = parser_for(answer_format)
    parsed = [*map(parser.add, pieces), parser.add("", last=True)]
    found = whole_calls([piece for part in parsed for piece in part.calls])
    assert len({call.id for call in found}) == len(found)
    return (
        "".join(part.reasoning for part in parsed),
        "".join(part.text for part in parsed),
        [(call.name, call.arguments) for call in found if call.complete],
    )


def walk(rng, grammar, tokens, wanted, length=400):
    """A text that the grammar allows. It follows the `wanted` texts for a while, and strays from them at random."""
    matcher = GrammarMatcher(grammar, frozenset([0]))
    text = plan = ""
    while len(text) < length:
        allowed = np.flatnonzero(
            np.unpackbits(matcher.mask().view(np.uint8), bitorder="little")[: len(tokens)]
        ).tolist()
        assert allowed, f"{text!r} is a dead end"
        if allowed[0] == 0 and (len(allowed) == 1 or (not plan and rng.random() < 0.3)):
            return text
        allowed = [token for token in allowed if token and tokens[token] != "Z"] or allowed
        plan = plan or rng.choice(wanted)
        planned = [token for token in allowed if token and plan.startswith(tokens[token])]
        if planned and rng.random() < 0.95:
            token = rng.choice(planned)
            plan = plan.removeprefix(tokens[token])
        else:
            strays = [token for token in allowed if tokens[token] in ' \n"}' and token]
            token = rng.choice(strays if strays and rng.random() < 0.7 else allowed)
            plan = plan if planned else ""
        matcher.accept(token)
        text += tokens[token]
    return None
