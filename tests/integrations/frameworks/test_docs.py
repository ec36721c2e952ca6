"""The examples run as they stand, against the loopback model."""

import pytest

from tests.integrations.frameworks.checks import assert_well_formed, outcomes
from tests.integrations.frameworks.scripted import Say
from tests.support import doc_examples, require

SET_UP, *EXAMPLES = doc_examples("docs/integrations.md")
PACKAGES = ["openai", "langchain_openai", "agents", "pydantic_ai", "pyobserver"]


@pytest.mark.parametrize(("package", "code"), [*zip(PACKAGES, EXAMPLES, strict=True)], ids=PACKAGES)
def test_each_integrations_example_runs(package, code, model, capsys):
    require(package)
    model.script("What is 2+2?", Say(("It is ", "4.")))
    names = {}
    exec(SET_UP + code, names)
    assert capsys.readouterr().out == ("It is 4.\n" if "print" in code else "")
    assert outcomes(names["log"]) == ["ok"]
    assert_well_formed(names["log"])


def test_the_examples_for_newcomers_run(model, capsys):
    require("langchain_openai")
    model.script("What is 2+2?", Say(("It is ", "4.")))
    for code in doc_examples("docs/migrating.md"):
        exec(code, {})
    assert capsys.readouterr().out == "search: ok\nIt is 4."
