"""The allocator of the cache's pages, on the host, with reference counts and a prefix cache."""

import collections
from collections.abc import Iterable, Iterator, Sequence

SCRAP = 0  # Padding and idle rows write to this page, so no sequence is given it.
# What decides a full page's keys and values: the prefix before it, as a number, and its tokens.
Content = tuple[int, tuple[int, ...]]


class Pages:
    """A pool of `count` pages of `size` tokens, counted by reference.

    A full page can be published, and is then shared by every sequence that starts with the same
    tokens. It can still be found when its last holder has gone, until its room is needed.
    """

    def __init__(self, count: int, size: int) -> None:
        self._size, self._holders = size, collections.Counter[int]()
        self._empty = list(range(count - 1, SCRAP, -1))
        # The published pages that have no holder, oldest first.
        self._kept = collections.OrderedDict[int, None]()
        # Each prefix has a number that is never used again, unlike the number of its last page.
        self._published: dict[Content, tuple[int, int]] = {}  # The page, and the prefix it ends.
        self._contents: dict[int, Content] = {}
        self._prefixes = 0

    @property
    def held(self) -> int:
        """The number of pages that have a holder."""
        return len(self._holders)

    @property
    def available(self) -> int:
        """The number of pages that `allocate` can give."""
        return len(self._empty) + len(self._kept)

    def allocate(self, count: int) -> list[int]:
        """Returns pages that the caller alone holds, and may write. So many must be available."""
        pages = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        self._holders.update(pages)
        return pages

    def share(self, pages: Sequence[int]) -> list[int]:
        """Adds a holder to each of the pages, and returns them."""
        for page in pages:
            self._kept.pop(page, None)
        self._holders.update(pages)
        return list(pages)

    def release(self, pages: Sequence[int]) -> None:
        """Takes a holder from each of a sequence's pages."""
        for page in reversed(pages):  # So the end of a prefix is evicted before its start.
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            del self._holders[page]
            if page in self._contents:
                self._kept[page] = None
            else:
                self._empty.append(page)

    def unheld(self, pages: Iterable[int]) -> int:
        """Returns how many of the pages have no holder. Sharing those lowers `available`."""
        return sum(page in self._kept for page in pages)

    def find(self, tokens: Sequence[int]) -> list[int]:
        """Returns the published pages of the longest prefix of the tokens that has some."""
        pages, prefix = [], 0
        for own in full_pages(tokens, self._size):
            if (prefix, own) not in self._published:
                break
            page, prefix = self._published[prefix, own]
            pages.append(page)
        return pages

    def publish(self, tokens: Sequence[int], pages: Sequence[int]) -> None:
        """Lets `find` return those of a sequence's pages that the tokens fill."""
        prefix = 0
        for own, page in zip(full_pages(tokens, self._size), pages, strict=False):
            if (prefix, own) not in self._published:
                if page in self._contents:  # It follows a twin of this prefix that was evicted.
                    del self._published[self._contents[page]]
                self._prefixes += 1
                self._published[prefix, own] = page, self._prefixes
                self._contents[page] = prefix, own
            prefix = self._published[prefix, own][1]

    def _evict(self) -> int:
        page, _ = self._kept.popitem(last=False)
        del self._published[self._contents.pop(page)]
        return page


def full_pages(tokens: Sequence[int], size: int) -> Iterator[tuple[int, ...]]:
    """Yields the tokens of each page that the sequence fills."""
    for end in range(size, len(tokens) + 1, size):
        yield tuple(tokens[end - size : end])
