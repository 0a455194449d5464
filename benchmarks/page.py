"""The benchmarks' page. What follows a marker such as `<!-- five -->`, up to the next blank line, is generated."""

import re
from collections import Counter

_BLOCK = re.compile(r"^<!-- (\w+) -->\n((?:.+\n)*)", re.MULTILINE)


class Page:
    def __init__(self, path):
        self._path = path

    def blocks(self):
        return dict(_BLOCK.findall(self._path.read_text()))

    def problems(self, names):
        """What would keep a run of the sections with these names from rewriting every table."""
        text = self._path.read_text()
        markers = Counter(name for name, _ in _BLOCK.findall(text))
        found = [f"The section {name!r} has no marker." for name in names if name not in markers]
        found += [f"The marker {name!r} has no section." for name in markers if name not in names]
        found += [f"The marker {name!r} appears {count} times." for name, count in markers.items() if count > 1]
        titles = re.findall(r"^(\|.*)\n\|[-:| ]+$", _BLOCK.sub("", text), re.MULTILINE)
        return found + [f"The table {title!r} has no marker." for title in titles]

    def write(self, name, text):
        new = f"<!-- {name} -->\n" + "".join(f"{line}\n" for line in text.splitlines() if line)
        self._path.write_text(_BLOCK.sub(lambda old: new if old[1] == name else old[0], self._path.read_text()))

    def clear(self):
        for name in self.blocks():
            self.write(name, "")
