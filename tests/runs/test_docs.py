from pyobserver.runs import Prices
from tests.runs.test_prices import usage
from tests.support import doc_examples, run_python


def test_the_example_prints_what_its_page_says(tmp_path):
    [example], [output] = doc_examples("docs/runs.md"), doc_examples("docs/runs.md", "text")
    assert run_python(example, cwd=tmp_path).stdout == output


def test_the_file_of_prices_reads(tmp_path):
    [text] = doc_examples("docs/runs.md", "json")
    (path := tmp_path / "prices.json").write_text(text)
    assert Prices(path).cost(usage(model="ours", cache_write_tokens=1000), 0) == 0.0035
