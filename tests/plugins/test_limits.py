"""What a running request holds of its caller's tokens. `test_sharing.py` has the limits on a server."""

from types import SimpleNamespace

from heddle.api.plugin import Caller, Chat, ImagePart, Job, Message, Options, TextPart
from heddle.plugins.limits import Limits, Settings


def test_a_request_holds_tokens_for_its_text_its_images_and_its_answer():
    call = SimpleNamespace(id="1", caller="ann", terms=Caller("ann"), reply_headers={}, at_end=lambda settle: None)
    chat = Chat([Message("user", [ImagePart(b""), TextPart("a" * 40), ImagePart(b"")])])
    Limits().admit(call, Job([chat], Options(max_tokens=5)), Settings(tokens_per_minute=10_000))
    assert call.reply_headers["x-ratelimit-remaining-tokens"] == str(10_000 - 2 * 1024 - 10 - 5)
