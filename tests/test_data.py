import functools
import hashlib
import http.server
import shutil
import threading
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import bdql
import recording
from conftest import pendulum_rows, shared

EPISODES = st.lists(
    st.tuples(st.integers(1, 6), st.sampled_from(["terminal", "timeout", "both"])), min_size=1
)


def numbered(episodes):
    """Each observation is (episode, step), so any crossing shows."""
    rows = [(i, t, end if t == n - 1 else "") for i, (n, end) in enumerate(episodes) for t in range(n)]
    states, ends = np.array([row[:2] for row in rows], float), np.array([row[2] for row in rows])
    flags = {"terminals": np.isin(ends, ["terminal", "both"]), "timeouts": np.isin(ends, ["timeout", "both"])}
    return {"observations": states, "actions": states / 1000, "rewards": np.ones(len(rows)), **flags}


@given(EPISODES, st.integers(0, 4), st.booleans())
def test_usable_rows_are_exactly_those_that_stay_in_their_episode(episodes, tail, hide_timeouts):
    episodes = [(80 + 2 * len(episodes), "terminal"), *episodes] + [(tail, "")] * (tail > 0)
    arrays = numbered(episodes)
    if hide_timeouts:  # only the next observations show where episodes end
        arrays["next_observations"] = arrays["observations"] + [0, 1]
        del arrays["timeouts"]
    data, episode = bdql.make_dataset(arrays), arrays["observations"][:, 0]
    usable = bdql.make_tensors(data, bdql.Scaling(2, 2), needs_next_action=True).usable
    expected = np.append(episode[1:] == episode[:-1], False) | arrays["terminals"]
    assert usable.tolist() == np.flatnonzero(expected).tolist()
    assert data.returns().tolist() == [length for length, _ in episodes]


@given(
    EPISODES, st.sampled_from([bool, np.uint8, np.float64]), st.booleans(), st.sampled_from(["npz", "hdf5"])
)
def test_layout_and_file_type_do_not_change_the_data(episodes, flag_type, columns, suffix):
    arrays = numbered(episodes)
    other = arrays | {key: arrays[key].astype(flag_type) for key in ("terminals", "timeouts")}
    other = {key: value[:, None] if columns and value.ndim == 1 else value for key, value in other.items()}
    (path := Path(f"written.{suffix}")).unlink(missing_ok=True)
    recording.write(path, other, "mine é", "Pendulum-v1")
    loaded = bdql.load_dataset(str(path))
    assert loaded.facts() == bdql.make_dataset(arrays, "mine é").facts() and loaded.env == "Pendulum-v1"


@given(st.floats(-100, 100), st.floats(0.01, 100), st.floats(-6, 6))
def test_scaling_is_reversible_and_standardises(low, width, power):
    arrays = pendulum_rows()
    arrays["actions"] = low + (arrays["actions"] + 2) / 4 * width
    arrays["observations"] = (arrays["observations"] + 5) * [10**power, 1, 0]
    data = bdql.make_dataset(arrays)
    scaling = bdql.fit_scaling(data, None, normalize=True)
    tensors = bdql.make_tensors(data, scaling, needs_next_action=True)
    assert scaling.action(tensors.actions).numpy() == pytest.approx(data.actions, abs=1e-4)
    assert tensors.states.std(0).tolist() == pytest.approx([1, 1, 0], abs=0.01)
    assert scaling.action(torch.tensor([[-1.0], [1.0]])).max() <= data.actions.max()


def test_every_layout_of_d4rl():
    for path in sorted(shared("d4rl_files").iterdir()):
        data = bdql.load_dataset(str(path))
        with h5py.File(path) as file:
            assert data.returns().sum() == pytest.approx(np.sum(file["rewards"]), rel=1e-4)
        assert len(data.returns()) == 2 and data.unmarked_ends == 0
    assert len(list(shared("d4rl_files").iterdir())) == 12


def test_minari_by_id_and_by_folder(monkeypatch):
    pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(shared("minari")))
    data = bdql.load_dataset("D4RL/door/human-v2")
    assert data.facts() == bdql.load_dataset(str(shared("minari/D4RL/door/human-v2"))).facts()
    assert (data.facts()["episodes"], data.actions.shape, data.unmarked_ends) == (25, (6729, 28), 0)


@pytest.mark.parametrize("suffix", ["npz", "hdf5"])
def test_truncated_and_oversized_files(suffix, monkeypatch):
    recording.write(path := Path(f"cut.{suffix}"), pendulum_rows(), "", "")
    with monkeypatch.context() as patch, pytest.raises(bdql.UserError, match="the limit is"):
        patch.setattr(bdql, "MAX_DATASET_BYTES", 1000)
        bdql.load_dataset(str(path))
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(bdql.UserError, match="truncated"):
        bdql.load_dataset(str(path))


def test_pickled_arrays_are_refused():
    np.savez("objects.npz", **pendulum_rows() | {"rewards": np.array([Path("x")] * 400)})
    with pytest.raises(bdql.UserError, match="allow_pickle"):
        bdql.load_dataset("objects.npz")


@pytest.fixture
def server(monkeypatch):
    """A loopback server for the folders first/ and mirror/."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=Path.cwd())
    recording.write(Path("mirror/hopper_medium-v2.hdf5"), pendulum_rows(), "", "")
    checksum = hashlib.sha256(Path("mirror/hopper_medium-v2.hdf5").read_bytes()).hexdigest()
    monkeypatch.setitem(bdql.D4RL_SHA256, "hopper-medium-v2", checksum)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        urls = [f"http://127.0.0.1:{httpd.server_port}/{name}/" for name in ("first", "mirror")]
        monkeypatch.setattr(bdql, "D4RL_SOURCES", urls)
        threading.Thread(target=httpd.serve_forever, args=[0.01]).start()
        yield
        httpd.shutdown()


@pytest.mark.parametrize("first", ["missing", "corrupt"])
def test_download_falls_back_to_the_mirror_then_uses_the_cache(server, first):
    if first == "corrupt":
        bdql.write_text(Path("first/hopper_medium-v2.hdf5"), "<html>")
    assert bdql.load_dataset("hopper-medium-v2").label == "D4RL hopper-medium-v2"
    shutil.rmtree("mirror")
    assert len(bdql.load_dataset("hopper-medium-v2").rewards) == 400
    assert [path.name for path in Path("d4rl").iterdir()] == ["hopper_medium-v2.hdf5"]


def test_a_failed_download_says_what_to_do(server):
    shutil.rmtree("mirror")
    with pytest.raises(bdql.UserError, match=r"Put the file at .*hopper_medium-v2.hdf5.*quickstart.yaml"):
        bdql.load_dataset("hopper-medium-v2")


def test_another_file_never_stands_in_for_d4rl():
    recording.write(Path("d4rl/hopper_medium-v2.hdf5"), pendulum_rows(), "", "")
    with pytest.raises(bdql.UserError, match="wrong checksum"):
        bdql.load_dataset("hopper-medium-v2")
