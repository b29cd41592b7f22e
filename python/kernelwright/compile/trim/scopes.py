"""Which namespaces a piece of code can see. Errs toward seeing too much."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

from kernelwright.compile.trim.splitting import Namespace

_REDIRECTION = re.compile(rb"\s*(?:using\s+namespace|namespace\s+(\w+)\s*=)([\w\s:]+);")


class Scopes:
    def __init__(self) -> None:
        #: For each namespace, the namespaces that a word leads to from there.
        self._inner: dict[Namespace, dict[bytes, set[Namespace]]] = defaultdict(dict)
        self._used: dict[Namespace, set[Namespace]] = defaultdict(set)

    def declare(self, namespace: Namespace) -> bool:
        """Returns whether it is new."""
        if not namespace or namespace in self._inner[namespace[:-1]].get(namespace[-1], ()):
            return False
        self.declare(namespace[:-1])
        self._inner[namespace[:-1]].setdefault(namespace[-1], set()).add(namespace)
        return True

    def redirect(self, namespace: Namespace, code: bytes) -> bool:
        """Take note of a using-directive or namespace alias. Returns whether `code` is one."""
        found = _REDIRECTION.fullmatch(code)
        if not found:
            return False
        targets = self.visible(namespace, set())
        for name in re.findall(rb"\w+", found[2]):
            outer = self._with_used(targets)
            targets = {inner for each in outer for inner in self._inner[each].get(name, ())}
        if found[1]:
            self._inner[namespace].setdefault(found[1], set()).update(targets)
        else:
            self._used[namespace].update(targets)
        return True

    def visible(self, namespace: Namespace, words: set[bytes]) -> set[Namespace]:
        """The namespaces around this one, and all that `words` can lead to from those."""
        seen: set[Namespace] = set()
        pending = [namespace[:length] for length in range(len(namespace) + 1)]
        while pending:
            each = pending.pop()
            if each not in seen:
                seen.add(each)
                pending += self._used[each]
                inner = self._inner[each]
                for word in inner.keys() & words:
                    pending += inner[word]
        return seen

    def _with_used(self, namespaces: Iterable[Namespace]) -> set[Namespace]:
        seen, pending = set(), list(namespaces)
        while pending:
            if (each := pending.pop()) not in seen:
                seen.add(each)
                pending += self._used[each]
        return seen
