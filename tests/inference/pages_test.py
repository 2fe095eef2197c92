"""The account of pages, against a cache that is only a dict of tokens."""

from hypothesis import given, settings
from hypothesis import strategies as st

from maxtext.inference.pages import SCRAP, Pages

COUNT, SIZE = 9, 2
TOKENS = st.lists(st.integers(0, 1), max_size=7)
# Start a sequence with a prompt and the answer that it will have; or end the one at an index.
ACTIONS = st.lists(st.tuples(TOKENS, TOKENS) | st.integers(0, 3), max_size=40)


@settings(max_examples=300)
@given(ACTIONS)
def test_no_page_is_lost_or_overwritten_or_shared_by_the_wrong_prefix(actions):
    pages, live, written = Pages(COUNT, SIZE), [], {}
    for action in actions:
        if isinstance(action, tuple):
            prompt, tokens = action[0], action[0] + action[1]
            found = pages.find(prompt)
            new = -(-len(tokens) // SIZE) - len(found)
            if new > pages.available - pages.unheld(found):
                continue
            table = pages.share(found) + pages.allocate(new)
            for i in range(len(found), len(table)):
                written[table[i]] = tokens[: (i + 1) * SIZE]
            pages.publish(prompt, table)
            assert len(pages.find(prompt)) == len(prompt) // SIZE
            live.append((tokens, table))
        elif live:
            tokens, table = live.pop(action % len(live))
            pages.publish(tokens, table)
            pages.release(table)
        for tokens, table in live:
            assert all(written[page] == tokens[: (i + 1) * SIZE] for i, page in enumerate(table))
        held = {page for _, table in live for page in table}
        assert (pages.held, pages.available) == (len(held), COUNT - 1 - len(held))
        assert SCRAP not in held


def test_a_released_prefix_is_kept_and_gives_way_from_its_end():
    pages, tokens = Pages(5, SIZE), [1, 2, 3, 4, 5, 6]
    pages.publish(tokens, table := pages.allocate(3))
    pages.release(table)
    pages.allocate(1)
    assert pages.find(tokens) == table
    pages.allocate(1)
    assert pages.find(tokens) == table[:2]
