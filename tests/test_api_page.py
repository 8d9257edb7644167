import re
from pathlib import Path

import truecounts as tc


def test_api_page_lists_exactly_the_public_names():
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    public_names = {f"{module}.{name}" for module in tc.__all__ for name in getattr(tc, module).__all__}
    assert set(re.findall(r"^   (\w+\.\w+)$", page, re.MULTILINE)) == public_names
