"""Two types of one name would link without a word, and then share their inline functions."""

import re
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_no_two_headers_define_the_same_type():
    homes = defaultdict(set)
    for folder in (each for each in ROOT.iterdir() if each.name != "build"):
        for header in folder.rglob("*.hpp"):
            text = header.read_text()
            namespaces = tuple(re.findall(r"^namespace ([\w:]+) \{", text, re.MULTILINE))
            types = r"^(?:struct|class|enum class) (\w+)(?: final)?(?: : .*)? \{"
            for name in re.findall(types, text, re.MULTILINE):
                homes[namespaces, name].add(header)
    assert homes[("tp_plan",), "Plan"]
    assert {name: headers for name, headers in homes.items() if len(headers) > 1} == {}
