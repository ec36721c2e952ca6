import re
import signal
import subprocess

import pytest

import pyobserver as po
from pyobserver.cli import COMMANDS
from pyobserver.cli.sources import Source
from tests.cli.helpers import Output, run_process, sse, stamped, write_ledger
from tests.support import python_command, run_python

CALL = po.ToolPreContext(0, "c", "t", run_id="r")
CLOCK = r"\d\d:\d\d:\d\d\.\d+"


def test_the_module_runs_and_tells_its_version():
    done = run_process("--version")
    assert (done.returncode, done.stdout) == (0, f"pyobserver {po.__version__}\n")


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(cli, name):
    code, out, _ = cli(name, "--help")
    assert code == 0
    assert out.startswith(f"usage: pyobserver {name}")


def test_tail_loads_nothing_heavy(tmp_path):
    code = """
        import sys
        from pyobserver.cli import main
        main(["tail", sys.argv[1]])
        assert not {"numpy", "psutil", "asyncio", "textual", "tqdm"} & set(sys.modules)
    """
    assert "call" in run_python(code, write_ledger(tmp_path, stamped(CALL))).stdout


@pytest.mark.parametrize(
    "line",
    [
        "",
        "frobnicate",
        "tail",
        "tail ./x --start now",
        "feed x --wait",
        "feed - -",
        "feed x --rate 0",
        "feed x --rate nan",
        "replay x",
        "replay x --hub h --speed -1",
        "audit x --json --csv",
        "audit x --since yesterdayish",
    ],
)
def test_bad_usage_exits_with_2(cli, line):
    code, out, err = cli(*line.split())
    assert (code, out) == (2, "")
    assert "usage:" in err


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("tail ./absent", "absent"),
        ("stats absent.jsonl", "absent.jsonl"),
        ("audit ../absent --json", "absent"),
        ("replay absent --hub h", "absent"),
        ("stats notes.txt", "no ledger"),
        ("tail reply.sse --follow", "no ledger"),
        ("tail http://example/x", "nats://"),
        ("tail nats://server", "hub's name"),
        ("tail " + "x" * 200, "there is no ledger"),
        ("feed absent.sse --hub h --wait", "absent.sse"),
        ("feed . --hub h", "is a folder"),
        ("feed reply.sse --hub ../x", "cannot name a hub"),
        ("feed reply.sse --ledger notes.txt", "notes.txt"),
        ("feed reply.sse --hub h --capacity 99999999999999", "capacity"),
    ],
)
def test_bad_input_exits_with_1_and_one_line(cli, tmp_path, line, cause):
    (tmp_path / "notes.txt").write_text("milk\neggs\n")
    (tmp_path / "reply.sse").write_text(sse("hi"))
    code, out, err = cli(*line.split())
    assert (code, out) == (1, "")
    assert cause in err.splitlines()[-1]
    assert "Traceback" not in err


@pytest.mark.parametrize("line", ["tail -", "stats -", "audit - --json", "replay - --hub h"])
def test_junk_on_a_pipe_is_refused_as_a_junk_file_is(line):
    done = run_process(*line.split(), input="milk\neggs\n")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1)
    assert "standard input is no ledger" in done.stderr


def test_junk_is_refused_before_its_pipe_ends(start_cli):
    process = start_cli("stats", "-")
    process.stdin.write("y\n" * 10_000)
    process.stdin.flush()
    assert process.wait(60) == 1


@pytest.mark.parametrize(
    "line",
    ["tail --json", "tail --json --kind tool.call", "tail --kind usage", "stats --json --run r"],
)
def test_a_damaged_ledger_reads_the_same_from_a_pipe(cli, tmp_path, line):
    other = po.TurnStartContext(0, run_id="other")
    rows = [seen.__replace__(missed=3).to_json() for seen in stamped(other, CALL, other)]
    text = "\n".join(["junk", *rows, *["junk"] * 150]) + "\n"
    (tmp_path / "a.jsonl").write_text(text)
    stored, piped = cli(*line.split(), "a.jsonl"), run_process(*line.split(), "-", input=text)
    assert (stored.code, piped.returncode) == (0, 0)
    assert re.sub(CLOCK, "", piped.stdout) == re.sub(CLOCK, "", stored.out)
    assert piped.stderr.count("is skipped") == stored.err.count("is skipped") == 100
    assert "151 damaged lines in all" in piped.stderr


def test_an_empty_pipe_is_an_empty_ledger():
    done = run_process("audit", "-", "--json", input="")
    assert (done.returncode, done.stdout) == (0, "[]\n")


def test_a_missing_extra_names_its_install_command():
    code = """
        import sys
        sys.modules["textual"] = None
        from pyobserver.cli import main
        sys.exit(main(["top", "chat"]))
    """
    done = subprocess.run(python_command(code), capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.endswith("pip install '.[top]'\n")
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize("line", ["tail .", "tail . -f", "audit . --csv", "stats .", "feed a.sse"])
def test_a_closed_pipe_ends_quietly(start_cli, tmp_path, line):
    write_ledger(tmp_path, stamped(*[CALL] * 300))
    (tmp_path / "a.sse").write_text(sse("hi"))
    process = start_cli(*line.split())
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 0)


def test_an_idle_tail_ends_when_its_reader_leaves(start_cli, tmp_path):
    process = start_cli("tail", write_ledger(tmp_path, stamped(CALL)), "--follow")
    assert "call" in process.stdout.readline()
    process.stdout.close()
    assert process.wait(30) == 0


def test_a_full_disk_under_stdout_is_one_line(start_cli, tmp_path):
    with open("/dev/full", "w") as full:
        process = start_cli("tail", write_ledger(tmp_path, stamped(CALL)), stdout=full)
    assert (process.stderr.read(), process.wait()) == ("pyobserver: No space left on device\n", 1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_the_run_and_closes_the_hub(start_cli, number):
    with po.attach("chat", follow=True) as sub:
        process = start_cli("feed", "-", "--hub", "chat")
        process.stdin.write(sse("hi", finished=False))
        process.stdin.flush()
        while sub.recv(60).kind != "text.delta":
            pass
        process.send_signal(number)
        assert (process.stderr.read(), process.wait()) == ("", 128 + number)
        last = sub.recv_batch(timeout=5)[-1].event
    assert (last.kind, last.stop_reason) == ("run.end", "interrupted")


def test_ctrl_c_ends_the_wait_for_a_hub(start_cli):
    process = start_cli("tail", "chat")
    Output(process.stderr.fileno()).until("./chat)\n")
    process.send_signal(signal.SIGINT)
    assert (process.stderr.read(), process.wait()) == ("", 130)


def test_a_bare_word_is_an_open_hub_then_a_ledger_then_a_hub_to_come(tmp_path):
    assert Source.parse("chat").kind == "hub"
    (tmp_path / "chat").mkdir()
    (tmp_path / "chat" / "__init__.py").touch()
    assert Source.parse("chat").kind == "hub"
    write_ledger(tmp_path / "chat", stamped(CALL))
    assert Source.parse("chat").kind == "ledger"
    with po.EventHub(name="chat"):
        assert Source.parse("chat").kind == "hub"
        assert Source.parse("./chat").kind == "ledger"


def test_a_url_is_shown_without_its_credentials():
    source = Source.parse("nats://ann:pa@ss@127.0.0.1:4333/chat")
    assert (source.url, source.name) == ("nats://ann:pa@ss@127.0.0.1:4333", "chat")
    assert str(source) == "nats://127.0.0.1:4333/chat"
    assert "ann" not in repr(source)


def test_ls_lists_hubs_with_their_producers(cli):
    assert cli("ls", "--json").json == []
    assert "no hub" in cli("ls").err
    with po.EventHub(64, name="chat") as hub, hub.subscribe():
        po.deliver(stamped(CALL, CALL), hub)
        [listed] = cli("ls", "--json").json
        cells = cli("ls").out.splitlines()[1].split()
    assert (listed["name"], listed["subscribers"]) == ("chat", 1)
    assert listed["producers"][0]["published"] == 2
    assert cells[:2] + cells[-3:] == ["chat", "1", "live", "2", "64"]


@pytest.mark.parametrize("before", [[], ["stats", "chat"], ["tail", "chat", "--since"]])
def test_a_refused_argument_is_quoted_without_its_password(cli, before):
    code, _, err = cli(*before, "nats://ann:o/a@r@localhost/chat")
    assert code == 2
    assert "nats://localhost/chat" in err
    assert "ann" not in err.splitlines()[-1].replace("cannot", "")
