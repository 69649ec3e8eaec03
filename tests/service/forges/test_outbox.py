"""Statuses and callbacks on their way out. The tests call the sender, and move its clock."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from email.utils import formatdate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from parity_service.errors import ApiError, SetupError
from parity_service.forges.changes import start
from parity_service.forges.source import Source
from parity_service.forges.statuses import fit_line, send_statuses
from parity_service.jobs import lifecycle
from parity_service.notify import outbox
from parity_service.notify.callbacks import check_callback, send_callbacks
from parity_service.settings import WebhookSettings, read_settings
from parity_service.store.columns import now
from standardwebhooks.webhooks import Webhook

from tests.service.forges.mocks import TOKEN, Receiver
from tests.service.forges.projects import Project, any_commit
from tests.service.forges.stores import CALLBACK_SECRET


def allowing(hosts):
    return WebhookSettings(callback_hosts=hosts, callback_secret=CALLBACK_SECRET)


@pytest.fixture
def send(service, monkeypatch):
    """Send what is due `after` so many more seconds, and return the messages, oldest first."""
    clock = now()
    monkeypatch.setattr(outbox, "now", lambda: clock)

    def run(after=0, hosts="127.0.0.1"):
        nonlocal clock
        clock += timedelta(seconds=after)
        send_statuses(service)
        send_callbacks(service, allowing(hosts))
        with service.database.read() as connection:
            return outbox.list_messages(connection)[::-1]

    return run


def queue(team, commit=None, branch="main"):
    source = Source(
        repository=team.name,
        commit=commit or any_commit(),
        branch=branch,
        ref=f"refs/heads/{branch}",
        base_branch="main",
        site="http://parity.test",
    )
    with team.service.database.write() as connection:
        return start(team.service, connection, team.repository, source, None)


def end(service, job, summary="It broke."):
    with service.database.write() as connection:
        lifecycle.finish(service, connection, job, summary)


@pytest.mark.parametrize(("forge", "state"), [("github", "error"), ("gitlab", "failed")])
def test_a_status_keeps_within_its_forges_limits(service, mock, send, forge, state):
    team = Project(service, None, mock, forge)
    job = queue(team, branch="b" * 400)
    end(service, job, "🔥 too\nhot " * 100)
    assert [message.state for message in send()] == ["delivered"] * 2
    assert team.states(job.commit) == ["pending", state]
    assert team.status(job.commit)["description"].startswith("ERROR: ? too hot")


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.text(st.characters(), max_size=300))
def test_any_description_fits(text):
    line = fit_line(text, 140)
    assert len(line) <= 140
    assert all(character >= " " and len(character.encode()) < 4 for character in line)


def test_retries_back_off_and_end_and_can_be_started_again(service, mock, send):
    team = Project(service, None, mock)
    job = queue(team)
    mock.replies.extend([(502, {}, f"no use, Bearer {TOKEN}")] * (len(outbox.BACKOFF) + 1))
    send()
    for tries, delay in enumerate(outbox.BACKOFF, 1):
        assert len(send(after=delay / 2)[0].attempts) == tries
        (message,) = send(after=delay * 1.2)
        assert len(message.attempts) == tries + 1
    assert (message.state, message.attempts[0].reply) == ("failed", "no use, Bearer ***")
    assert outbox.redeliver(service, message.id).state == "waiting"
    assert send()[0].state == "delivered"
    assert team.states(job.commit) == ["pending"]


@pytest.mark.parametrize(
    ("status", "headers", "text", "seconds"),
    [
        (429, lambda: {"Retry-After": 600}, "", 600),
        (503, lambda: {"Retry-After": formatdate(time.time() + 600, usegmt=True)}, "", 600),
        (
            403,
            lambda: {"X-RateLimit-Remaining": 0, "X-RateLimit-Reset": int(time.time()) + 600},
            "",
            600,
        ),
        (403, dict, "You have exceeded a secondary rate limit.", 60),
        (429, lambda: {"Retry-After": "soon"}, "", 60),
    ],
)
def test_a_rate_limit_pauses_everything_with_that_token(
    service, mock, send, status, headers, text, seconds
):
    for _ in range(2):
        queue(Project(service, None, mock))
    mock.replies.append((status, headers(), text))
    send()
    waiting = send(after=seconds / 2)
    assert len(mock.requests) == 1
    assert waiting[1].next_attempt_at > outbox.now()
    assert [message.state for message in send(after=seconds / 2 + 1)] == ["delivered"] * 2


def test_a_rate_limit_that_lasts_doubles_the_pause(service, mock, send):
    queue(Project(service, None, mock))
    mock.replies += [(403, {}, "You have exceeded a secondary rate limit.")] * 2
    send()
    send(after=61)
    assert [message.state for message in send(after=100)] == ["waiting"]
    assert [message.state for message in send(after=21)] == ["delivered"]


def test_a_rate_limit_stops_the_posts_to_further_pipelines(service, mock, send):
    pipelines = [{"id": number, "sha": "0" * 40, "ref": "main"} for number in (2, 1)]
    mock.replies += [(200, {}, json.dumps(pipelines)), (200, {}, "[]"), (429, {}, "Retry later")]
    queue(Project(service, None, mock, "gitlab"))
    assert [message.state for message in send()] == ["waiting"]
    assert [request.method for request in mock.requests] == ["GET", "GET", "POST"]


def test_a_late_pending_never_overwrites_the_verdict(service, mock, send):
    team = Project(service, None, mock)
    job = queue(team)
    mock.replies.append((500, {}, ""))
    send()
    end(service, job)
    pending, verdict = send()
    assert (pending.state, verdict.state) == ("superseded", "delivered")
    with pytest.raises(ApiError, match="later status"):
        outbox.redeliver(service, pending.id)
    send(after=10**6)
    assert team.states(job.commit) == ["error"]


def test_a_message_whose_sender_died_holds_its_place_and_is_taken_over(service, mock, send):
    team = Project(service, None, mock)
    job, other = queue(team), queue(team)
    assert [outbox.claim(service, "status").tries for _ in range(2)] == [1, 1]
    end(service, job)
    send()
    assert mock.requests == []
    send(after=61)
    assert (team.states(job.commit), team.states(other.commit)) == (["error"], ["pending"])


def test_several_senders_send_each_status_once_and_in_order(service, mock):
    team = Project(service, None, mock)
    jobs = [queue(team) for _ in range(10)]
    for job in jobs:
        end(service, job)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: send_statuses(service), range(4)))
    assert [team.states(job.commit) for job in jobs] == [["pending", "error"]] * 10


def test_a_cancelled_job_leaves_another_branchs_verdict_standing(service, mock, send):
    team = Project(service, None, mock)
    done = queue(team)
    end(service, done, "The first verdict.")
    lifecycle.cancel(service, queue(team, done.commit, "other").id)
    send()
    assert team.status(done.commit)["description"] == "ERROR: The first verdict."


def test_gitlab_refusing_a_second_pending_is_no_failure(service, mock, send):
    team = Project(service, None, mock, "gitlab")
    queue(team, queue(team).commit)
    assert [(m.state, m.attempts[0].status) for m in send()] == [
        ("delivered", 201),
        ("delivered", 400),
    ]
    mock.violations.clear()


def test_a_callback_is_signed_and_keeps_its_id_when_retried(service, mock, send):
    with Receiver() as receiver:
        url = f"{receiver.url}/inbox/private?key=private"
        job = queue(Project(service, None, mock, callback=url))
        end(service, job)
        receiver.replies.append((500, {}, "Cannot POST /inbox/private?key=private"))
        send()
        message = send(after=2)[-1]
    first, second = receiver.requests
    body = Webhook(CALLBACK_SECRET).verify(second.body, second.headers)
    assert first.headers["webhook-id"] == second.headers["webhook-id"]
    assert (body["type"], body["data"]["verdict"]) == ("job.done", "error")
    assert body["data"]["url"] == f"http://parity.test/jobs/{job.id}"
    assert message.state == "delivered"
    assert "private" not in message.model_dump_json()


def test_a_cancelled_job_calls_back_and_a_410_is_not_retried(service, mock, send):
    with Receiver() as receiver:
        lifecycle.cancel(service, queue(Project(service, None, mock, callback=receiver.url)).id)
        receiver.replies.append((410, {}, ""))
        assert send()[-1].state == "failed"
    assert json.loads(receiver.requests[0].body)["type"] == "job.cancelled"


def test_no_redirect_is_followed(service, mock, send):
    with Receiver() as receiver, Receiver() as elsewhere:
        end(service, queue(Project(service, None, mock, callback=receiver.url)))
        for server in (mock, receiver):
            server.replies.append((307, {"Location": elsewhere.url}, ""))
        pending, _, callback = send()
    assert elsewhere.requests == []
    assert pending.attempts[0].status == callback.attempts[0].status == 307
    assert callback.state == "waiting"


def test_the_list_of_hosts_is_consulted_again_before_sending(service, mock, send):
    with Receiver() as receiver, Receiver() as allowed:
        end(service, queue(Project(service, None, mock, callback=receiver.url)))
        message = send(hosts=f"127.0.0.1:{allowed.port}")[-1]
    assert receiver.requests == []
    assert message.state == "failed"
    assert "PARITY_CALLBACK_HOSTS" in message.attempts[0].reply


def test_which_urls_a_list_of_hosts_allows():
    """Only the text is judged here: nothing is looked up or sent."""
    hosts = allowing("Hooks.test, *.team.test, one.test:8443")
    for url in ("http://HOOKS.test:81/x", "https://a.b.team.test", "https://one.test:8443/"):
        check_callback(url, hosts)
    for url in (
        "http://hooks.test.other.test",
        "http://hooks.test@other.test",
        "http://user:word@hooks.test",
        "http://other.test#hooks.test",
        "http://otherteam.test",
        "https://one.test",
        "ftp://hooks.test",
        "http://hooks.test/\n",
        "http://hooks.test/" + "x" * 2000,
        "",
    ):
        with pytest.raises(ApiError):
            check_callback(url, hosts)
    with pytest.raises(ApiError, match="Callbacks are off"):
        check_callback("http://hooks.test", allowing(""))


@pytest.mark.parametrize(
    "given", [{"callback_secret": "plain-word"}, {"callback_hosts": "https://plain-word.test"}]
)
def test_a_bad_setting_is_named_without_its_value(given):
    with pytest.raises(SetupError, match="PARITY_CALLBACK_") as caught:
        read_settings(WebhookSettings, **given)
    assert "plain-word" not in str(caught.value)


def test_on_gitlab_a_status_joins_the_pipelines_that_can_block_a_merge(service, mock, send):
    team, commit, merged = Project(service, None, mock, "gitlab"), any_commit(), any_commit()
    mock.pipelines = [
        {"id": 4, "sha": merged, "ref": "refs/merge-requests/8/merge"},
        {"id": 3, "sha": commit, "ref": "refs/merge-requests/7/head"},
        {"id": 2, "sha": commit, "ref": "another-branch"},
        {"id": 1, "sha": commit, "ref": "main"},
    ]
    mock.merge_requests = [
        {"iid": iid, "state": "opened", "sha": commit, "head_pipeline": head}
        for iid, head in zip((8, 7), mock.pipelines, strict=False)
    ]
    # These fill the first page of each list.
    mock.pipelines[:0] = [{"id": 9, "sha": commit, "ref": "nightly"}] * 100
    mock.merge_requests[:0] = [{"iid": 9, "state": "closed", "sha": commit}] * 100
    end(service, queue(team, commit))
    assert {message.state for message in send()} == {"delivered"}
    statuses = [*mock.statuses[team.name, commit], *mock.statuses[team.name, merged]]
    assert sorted((each["pipeline_id"], each["state"]) for each in statuses) == [
        (pipeline, state) for pipeline in (1, 3, 4) for state in ("failed", "pending")
    ]


@pytest.mark.parametrize(("status", "state"), [(502, "waiting"), (403, "delivered")])
def test_gitlab_gets_no_status_while_its_pipelines_are_unknown(service, mock, send, status, state):
    mock.replies.append((status, {}, "no"))
    queue(Project(service, None, mock, "gitlab"))
    assert [message.state for message in send()] == [state]
    assert any(request.method == "POST" for request in mock.requests) == (state == "delivered")


@pytest.mark.parametrize(("minutes", "minted"), [(60, 1), (5, 2)])
def test_a_github_apps_token_is_kept_until_it_nears_its_end(service, mock, send, minutes, minted):
    mock.token_life = timedelta(minutes=minutes)
    team = Project(service, None, mock, token=mock.install_app(), app_id="1234")
    end(service, job := queue(team))
    send()
    assert team.states(job.commit) == ["pending", "error"]
    assert sum(request.path.endswith("/access_tokens") for request in mock.requests) == minted
