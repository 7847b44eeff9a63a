"""Chooses the tables and columns that a question needs, when a schema is too large to show whole."""

from __future__ import annotations

import heapq
import math
import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence

from aupair_domains.sql.engines.base import Table

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z\xdf-\u024f]+|\d+|[\u3040-\u9fff\uac00-\ud7af]|[^\W\d_a-zA-Z]+")
_ENDING = re.compile(r"(?<=\w{3})(?:ies|ing|ed|es|(?<!s)s|[ey])$")
_COMMON = re.compile(
    "a|all|an|and|any|are|as|at|be|by|did|do|does|each|for|from|give|had|has|have|how|id|in|is|it|its|list|many|me"
    "|much|of|on|or|per|show|than|that|the|their|there|they|to|was|were|what|when|where|which|who|whose|with"
)


def words(text: str) -> set[str]:
    """Return the stems of the words in prose or in names such as `orderItems` and `order_items`."""
    found = {word.lower() for word in _WORD.findall(text)}
    return {_ENDING.sub("", _ENDING.sub("", word)) for word in found if not _COMMON.fullmatch(word)}


class Index:
    """The tables of a schema, searchable by word and linked by their keys. Tables are known by their place."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._names = [words(table.path[-1]) for table in tables]
        self._weights: list[dict[str, float]] = []
        for table, name in zip(tables, self._names, strict=True):
            comments = " ".join([*table.path[:-1], table.comment, *(column.comment for column in table.columns)])
            weights = dict.fromkeys(words(comments), 0.8)
            weights |= dict.fromkeys(words(" ".join(column.name for column in table.columns)), 1.0)
            self._weights.append(weights | dict.fromkeys(name, 2 + 2 / max(1, len(name))))
        spread = Counter(word for weights in self._weights for word in weights)
        self._rarity = {word: math.log(1 + len(tables) / count) for word, count in spread.items()}
        self._links = _links(tables)

    def choose(self, question: str, cost: Callable[[int], int], budget: int) -> set[int]:
        """Return the most relevant tables that fit the budget, with those that join them, and then their neighbours."""
        chosen: set[int] = set()
        left = budget

        def take(places: Collection[int]) -> bool:
            nonlocal left
            needed = sum(cost(place) for place in places if place not in chosen)
            if needed > left:
                return False
            chosen.update(places)
            left -= needed
            return True

        leading, others = self._rank(question)
        for place in leading:
            # Another leading table may be just as near to this one, by a link that the question needs too.
            routes = [self._route(place, {goal}) for goal in leading[:4] if goal in chosen]
            if take(self._route(place, chosen)) or take([place]):
                for route in routes:
                    take(route)
        neighbours = Counter(other for place in sorted(chosen) for other in sorted(self._links[place]))
        bridges = [place for place, count in neighbours.most_common() if count > 1]
        nearest = [other for place in leading[:3] for other in sorted(self._links[place])[:12]]
        by_links = sorted(range(len(self._links)), key=lambda place: -len(self._links[place]))
        for place in [*bridges[:12], *others[:12], *nearest, *others[12:], *neighbours] if leading else by_links:
            if left < budget // 50:
                break
            if place not in chosen and cost(place) <= left:
                take(self._route(place, chosen))
                take([place])
        return chosen

    def _rank(self, question: str) -> tuple[list[int], list[int]]:
        """Return the tables that between them cover the question's words, best first, and then all other matches."""
        asked = words(question)
        hits = {
            place: {word: weights[word] * self._rarity[word] for word in sorted(asked & weights.keys())}
            for place, weights in enumerate(self._weights)
            if not asked.isdisjoint(weights)
        }
        covered: Counter[str] = Counter()

        def gain(place: int) -> float:
            return sum(max(0.0, weight - covered[word]) for word, weight in hits[place].items())

        others = sorted(hits, key=lambda place: -gain(place))
        leading: list[int] = []
        while others and len(leading) < 24 and gain(best := max(others, key=gain)) > 0:
            others.remove(best)
            leading.append(best)
            covered |= Counter(hits[best])
        return leading, others

    def _route(self, start: int, goals: Collection[int]) -> tuple[int, ...]:
        """Return the tables on the best way to any goal. A table that everything refers to joins little."""
        queue: list[tuple[float, tuple[int, ...]]] = [(0.0, (start,))]
        seen = {start}
        while queue and goals:
            distance, route = heapq.heappop(queue)
            if route[-1] in goals:
                return route
            for other in self._links[route[-1]] - seen:
                seen.add(other)
                step = 0 if other in goals else 1 + len(self._links[other]) / 10
                heapq.heappush(queue, (distance + step, (*route, other)))
        return (start,)


def _links(tables: Sequence[Table]) -> list[set[int]]:
    """Return each table's neighbours by foreign key, or, where it declares none, by names such as `customer_id`."""
    by_path = {".".join(table.path).lower(): place for place, table in enumerate(tables)}
    by_words = {frozenset(words(table.path[-1]) - {"dim", "tbl"}): place for place, table in enumerate(tables)}
    links: list[set[int]] = [set() for _ in tables]
    for place, table in enumerate(tables):
        parents = [by_path.get(".".join(key.table).lower()) for key in table.foreign_keys] or [
            by_words.get(frozenset(words(key[1])))
            for column in table.columns
            if (key := re.fullmatch(r"(\w+?)_?(?:id|key)", column.name, re.I))
        ]
        for parent in parents:
            if parent is not None and parent != place:
                links[place].add(parent)
                links[parent].add(place)
    return links
