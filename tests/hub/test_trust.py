import contextlib
import errno
import gc
import os
import shutil
import subprocess
import threading

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyobserver import CustomContext, EventHub, HubError, attach, list_hubs
from tests.hub.helpers import PRODUCER, drain, numbers, publish
from tests.support import python_command, run_python, unavailable, wait_until


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def give_away(path):
    if os.geteuid() != 0:
        pytest.skip("only root can give a file to another user")
    os.chown(path, 12345, -1)


def make_symlink(path):
    path.rename(real := path.with_name("real"))
    path.symlink_to(real)


FAULTS = [
    (lambda path: path.chmod(0o755), "open to other users"),
    (give_away, "belongs to another user"),
    (make_symlink, "is a symlink"),
]


def test_segments_are_private_whatever_the_umask(hub_folder, monkeypatch):
    monkeypatch.setenv("PYOBSERVER_DIR", str(folder := hub_folder / "new"))
    umask = os.umask(0)
    try:
        with EventHub() as hub, hub.subscribe():
            assert folder.stat().st_mode & 0o777 == 0o700
            assert [path.stat().st_mode & 0o777 for path in folder.iterdir()] == [0o600] * 4
    finally:
        os.umask(umask)


@pytest.mark.parametrize(("spoil", "words"), FAULTS)
def test_a_folder_that_is_not_ours_alone_is_refused(hub_folder, monkeypatch, spoil, words):
    (folder := hub_folder / "hubs").mkdir(0o700)
    spoil(folder)
    monkeypatch.setenv("PYOBSERVER_DIR", f"{folder}/")
    for use in EventHub, list_hubs, lambda: attach("chat"):
        with pytest.raises(HubError, match=words):
            use()


@pytest.mark.parametrize("suffix", ["ring", "hub"])
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        *FAULTS,
        (
            lambda path: overwrite(path, 8, b"\x63"),
            "layout version 99, and this pyobserver reads up to 2",
        ),
        (lambda path: overwrite(path, 0, b"junk"), "is damaged, or is not a segment"),
        (lambda path: os.truncate(path, path.stat().st_size + 8), "does not match its size"),
    ],
)
def test_a_bad_segment_fails_that_reader_alone(open_hub, hub_folder, suffix, spoil, words):
    hub, turn = open_hub()
    earlier = hub.subscribe()
    [path] = hub_folder.glob(f"*.{suffix}")
    spoil(path)
    with pytest.raises(HubError, match=words):
        attach("chat")
    publish(turn, [1])
    hub.close()
    assert numbers(earlier) == [1]
    assert os.path.lexists(path), "what we cannot read is not ours to remove"


def test_a_damaged_ring_is_reported_once_and_the_others_go_on(open_hub, hub_folder):
    hub, turn = open_hub(16)
    [ring] = hub_folder.glob("*.ring")
    _, other = open_hub()
    sub = hub.subscribe()
    publish(turn, [1])
    overwrite(ring, 256, b"\xff" * 8)
    with pytest.raises(HubError, match="is damaged"):
        drain(sub)
    publish(other, [2])
    assert numbers(drain(sub)) == [2]


def test_a_batch_keeps_the_events_before_a_damaged_one(open_hub, hub_folder):
    hub, turn = open_hub(arena_bytes=4096, capacity=16)
    subs = hub.subscribe(), hub.subscribe()
    for delta in "1", "spoil me", "3":
        turn.text(delta)
    [ring] = hub_folder.glob("*.ring")
    overwrite(ring, ring.read_bytes().index(b"spoil me"), b"\xff")
    for sub, receive in zip(subs, (subs[0].recv_batch, subs[1].recv_columns), strict=True):
        assert len(receive()) == 1
        with pytest.raises(HubError, match="is damaged"):
            receive()
        assert [(seen.seq, seen.missed) for seen in drain(sub)] == [(3, 1)]


@given(st.lists(st.tuples(st.integers(0, 1400), st.binary(min_size=1, max_size=8)), max_size=6))
def test_damage_anywhere_gives_events_or_an_error_and_then_an_end(open_hub, hub_folder, edits):
    hub, turn = open_hub(16, arena_bytes=1024, name=None)
    subs = hub.subscribe(), hub.subscribe()
    for number in range(5):
        turn.text("é" * number)
        turn.emit(CustomContext("n", [number]))
    [ring] = hub_folder.glob(f"{hub.name}@*.ring")
    with open(ring, "r+b") as file:
        hub.close()
        for offset, data in edits:
            os.pwrite(file.fileno(), data, offset)
    for sub, receive in zip(subs, (subs[0].recv_batch, subs[1].recv_columns), strict=True):
        for _ in range(40):
            with contextlib.suppress(HubError):
                receive(timeout=1)
        assert "closed" in repr(sub)


def test_a_mapping_error_fails_that_reader_alone(open_hub):
    hub, _ = open_hub(arena_bytes=32 << 20)
    done = run_python("""
        import psutil, resource
        from pyobserver import HubError, attach
        limit = psutil.Process().memory_info().vms + (16 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        try:
            attach("chat")
        except HubError as error:
            print(error)
    """)
    assert "cannot map" in done.stdout
    assert [info.name for info in list_hubs()] == [hub.name]


NO_ROOM = """
import os, pyobserver
try:
    pyobserver.EventHub(arena_bytes=128 << 20)
except OSError as error:
    print(error.errno, os.listdir(os.environ["PYOBSERVER_DIR"]), error)
"""


def test_too_little_room_names_the_size_and_the_cure_and_leaves_nothing(hub_folder):
    small_tmpfs = 'mount -t tmpfs -o size=64m,mode=700 tmpfs "$PYOBSERVER_DIR" && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", small_tmpfs, "sh"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*command, "true"], capture_output=True).returncode
    ):
        # Without the right to mount, a limit on file size fails the same call.
        command = ["sh", "-c", 'ulimit -f 65536 && exec "$@"', "sh"]
    printed = subprocess.check_output([*command, *python_command(NO_ROOM)], text=True)
    assert printed.split()[:2] in ([str(errno.ENOSPC), "[]"], [str(errno.EFBIG), "[]"])
    assert "128.5 MiB" in printed
    assert "--shm-size" in printed


def test_a_forked_child_without_room_runs_on_and_owns_up_later():
    sub = attach("chat", follow=True)
    done = run_python(
        PRODUCER
        + """
import resource
if os.fork() == 0:
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    for _ in range(5):
        turn.text("0")
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    time.sleep(1.1)
    turn.text("1")
    print(hub.dropped)
    sys.exit()
os.wait()
"""
    )
    assert [(seen.event.delta, seen.missed) for seen in drain(sub)] == [("1", 5)]
    assert done.stdout == "5\n"
    assert "dropped a text.delta event" in done.stderr


def test_nothing_is_left_after_10_000_hubs_and_subscriptions(hub_folder):
    process = psutil.Process()
    if not hasattr(process, "memory_maps"):
        unavailable("needs a list of this process's mappings")

    def resources():
        mappings = [one for one in process.memory_maps() if str(hub_folder) in one.path]
        return process.num_fds(), len(mappings), threading.active_count(), os.listdir(hub_folder)

    gc.collect()
    before = resources()
    for number in range(10_000):
        hub = EventHub(4, name="chat", arena_bytes=1024)
        sub = hub.subscribe()
        if number % 2:  # the others are only dropped
            hub.close()
            sub.close()
        del hub, sub
    # The thread that closes dropped ones lingers for a moment.
    wait_until(lambda: resources()[2] <= before[2])
    after = resources()
    assert (after[0] <= before[0], after[1], after[3]) == (True, 0, [])


def test_a_dead_segment_of_another_layout_does_not_block_its_name(open_hub, hub_folder, caplog):
    run_python(PRODUCER + "os._exit(0)")
    [control] = hub_folder.glob("*.hub")
    overwrite(control, 8, b"\x63")
    publish(open_hub()[1], [1])
    assert numbers(drain(attach("chat", start="oldest"))) == [1]
    assert control.exists()
    assert "layout version 99" in caplog.text


def test_a_hub_whose_files_were_removed_says_so(open_hub, hub_folder):
    hub, _ = open_hub()
    shutil.rmtree(hub_folder)
    with pytest.raises(HubError, match="were removed"):
        hub.subscribe()


def test_a_ring_that_cannot_be_opened_for_now_holds_up_no_other():
    done = run_python(
        PRODUCER
        + """
import resource
sub = hub.subscribe()
turn.text("mapped")
EventHub(name="chat").on_text_delta(TextDeltaContext(0, "later"))
limits = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
while True:
    try:
        print(sub.recv().event.delta)
        break
    except HubError as error:
        failure = error.errno
resource.setrlimit(resource.RLIMIT_NOFILE, limits)
print(sub.recv().event.delta, failure)
"""
    )
    assert done.stdout == f"mapped\nlater {errno.EMFILE}\n"
