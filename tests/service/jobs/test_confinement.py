import io
import os

import pytest
from parity_service.jobs.attachments import checked_names
from parity_service.jobs.confinement import check_hosts, check_paths, localize_specs
from parity_service.jobs.submission import Submission, submit
from parity_service.store.tables import upload_chunks
from parity_service.store.uploads import CHUNK_BYTES, fetch_upload, store_upload

from parity import SpecError
from parity.core.errors import Refusal
from parity.spec.cases import expand
from parity.spec.loading import specs_from_data
from tests.service.harness import TINY


@pytest.fixture
def allowed(tmp_path):
    for folder in ("allowed", "allowed-not"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "kernel.py").touch()
    (tmp_path / "allowed/link.py").symlink_to(tmp_path / "allowed-not/kernel.py")
    (tmp_path / "allowed/python.py").symlink_to(tmp_path / "allowed-not/kernel.py")
    (tmp_path / "allowed/door").symlink_to(tmp_path / "allowed-not")
    return tmp_path / "allowed"


@pytest.mark.parametrize(
    "change",
    [
        {"candidate": "../allowed-not/kernel.py:f"},
        {"candidate": "link.py:f"},
        {"candidate": "python.py:f"},
        {"candidate": "door/kernel.py:f"},
        {"reference": {"python": "~/kernel.py:f"}},
        {"candidate": ["fused", {"python": "../allowed-not/kernel.py:f"}]},
        {"matrix": {"candidate.python": ["../allowed-not/kernel.py:f"]}},
        {"model": "../allowed-not/kernel.py:f", "candidate": "kernel.py:f"},
        {"pretrained": "door"},
        {"model": "gpt2-lm", "config": {}, "checks": {"training": {"python": "link.py:f"}}},
        {
            "model": "gpt2-lm",
            "config": {},
            "checks": "training",
            "candidate": {"optimizer": "link.py:f"},
        },
        {"matrix": {"pretrained": ["../allowed-not"]}},
    ],
)
def test_a_path_that_leaves_the_allowed_folder_is_refused(allowed, change):
    with pytest.raises(SpecError, match="--allow` or PARITY_ALLOWED_FOLDERS"):
        check_paths(expand(specs_from_data([TINY | change])), [allowed], exist=False)


def test_by_default_no_folder_is_allowed(server, tmp_path):
    with pytest.raises(SpecError, match="none are listed"):
        check_paths(expand(specs_from_data([TINY | {"candidate": "kernel.py:f"}])), [], exist=False)
    response = server.http.post("/v1/jobs", json=TINY | {"pretrained": str(tmp_path)})
    assert response.json()["errors"][0]["field"] == "pretrained"


def test_a_relative_path_starts_at_the_first_folder(allowed):
    specs = specs_from_data([TINY | {"candidate": "kernel.py:f", "pretrained": "org/model"}])
    [spec] = localize_specs(specs, None, [allowed], fetch=None)
    assert (spec.candidate.python, spec.pretrained) == (f"{allowed}/kernel.py:f", "org/model")


def test_an_upload_reaches_the_worker_whole_or_not_at_all(store, tmp_path):
    content = os.urandom(2 * CHUNK_BYTES + 5)
    upload = store_upload(store.database, io.BytesIO(content), "../in puts.npz")

    def fetch(upload_id):
        return fetch_upload(store.database, upload_id, tmp_path)

    specs = specs_from_data([TINY | {"pretrained": upload.path}])
    assert submit(store, Submission(specs=specs)).state == "queued"
    [spec] = localize_specs(specs, None, [], fetch)
    assert spec.pretrained == str(tmp_path / upload.id / "_in_puts.npz")
    assert (tmp_path / upload.id / "_in_puts.npz").read_bytes() == content

    with store.database.write() as connection:
        connection.execute(upload_chunks.delete().where(upload_chunks.c.number == 1))
    with pytest.raises(Refusal, match="damaged"):
        fetch(upload.id)
    with pytest.raises(SpecError, match="POST /v1/uploads"):
        submit(store, Submission(specs=specs_from_data([TINY | {"pretrained": "upload:absent"}])))
    with pytest.raises(SpecError, match="Python code"):
        check_paths(
            expand(specs_from_data([TINY | {"candidate": "upload:x.py:f"}])), [], exist=False
        )


def test_an_upload_goes_by_its_content(store):
    contents = b"PK one", b"PK one", b"PK two"
    first, again, other = (store_upload(store.database, io.BytesIO(c), "a.npz") for c in contents)
    assert first.id == again.id != other.id
    with store.database.read() as connection:
        assert len(connection.execute(upload_chunks.select()).all()) == 2


@pytest.mark.parametrize(
    "names",
    [["../a.py"], ["/a.py"], ["a/../../b"], ["a", "a/b"], ["a", "./a"], ["a\0"], ["a" * 300]],
)
def test_an_attached_file_stays_inside_the_jobs_folder(names):
    with pytest.raises(SpecError, match="files: "):
        checked_names(names)


def served_at(url):
    return {"model": "hf", "pretrained": "acme/tiny", "candidate": {"name": "server", "url": url}}


def test_by_default_no_inference_server_is_allowed(server):
    response = server.http.post("/v1/jobs", json=served_at("http://127.0.0.1:1/v1"))
    assert response.status_code == 422
    assert "PARITY_ALLOWED_HOSTS" in response.text


def test_an_inference_server_must_be_on_the_list():
    def check(spec):
        check_hosts(expand(specs_from_data([spec])), ["llm.test:8000", "*.gpu.test"])

    listed = served_at("http://LLM.test:8000/v1")
    check(listed)
    check(served_at("https://one.gpu.test"))
    swept = listed | {"matrix": {"candidate.url": ["http://other.test"]}}
    for spec in (served_at("http://llm.test/v1"), served_at("http://notgpu.test"), swept):
        with pytest.raises(SpecError, match="A job may not call"):
            check(spec)
