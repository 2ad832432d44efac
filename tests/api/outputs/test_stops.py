import copy

from hypothesis import given, settings
from hypothesis import strategies as st

from heddle.api.outputs.stops import StopFilter


@settings(max_examples=500)
@given(pieces=st.lists(st.text("abc", max_size=4)), stops=st.lists(st.text("abc", min_size=1, max_size=5), max_size=3))
def test_the_stop_that_ends_first_wins_and_only_a_possible_start_is_held(pieces, stops):
    stop_filter = StopFilter(stops)
    text = ""
    sent = ""
    for piece in pieces:
        text += piece
        more, stopped = stop_filter.add(piece)
        sent += more
        for end in range(len(text) + 1):
            if ending := [stop for stop in stops if text[:end].endswith(stop)]:
                assert (sent, stopped) == (text[: end - max(map(len, ending))], True)
                return
        held = next((text[i:] for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in stops)), "")
        assert (sent + held, copy.copy(stop_filter).flush(), stopped) == (text, held, False)


def test_a_long_partial_match_is_not_searched_again_for_each_character(monkeypatch):
    looks = []
    begins = StopFilter._begins_a_stop
    monkeypatch.setattr(StopFilter, "_begins_a_stop", lambda self, text: looks.append(1) or begins(self, text))
    stop_filter = StopFilter(["a" * 1022 + f"{number:02}" for number in range(64)])
    sent = "".join(stop_filter.add("a")[0] for _ in range(3000))
    assert (sent, stop_filter.add("63")) == ("a" * 1978, ("", True))
    assert len(looks) <= 2 * 3002
