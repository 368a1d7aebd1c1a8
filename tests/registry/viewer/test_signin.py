"""Who gets pages from `view` and `serve`, and what a browser does with them."""

import re
import time

import httpx
import pytest

from evalfleet_core.base.settings import Settings
from evalfleet_orchestrator.drive.connection import connect
from evalfleet_registry.viewer.signin import token
from tests.support import Project, Serve, wait_until
from tests.support.driver import Driver, played

KEY, READ_KEY = "the key of this test", "the-read-key-of-this-test"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(scope="module")
def registry(home):
    with connect(Settings(home)) as registry:
        yield registry


@pytest.fixture(scope="module")
def served(home, tmp_path_factory):
    env = {"EVALFLEET_API_KEY": KEY, "EVALFLEET_READ_KEY": READ_KEY, "EVALFLEET_HOME": home}
    with Serve(tmp_path_factory.mktemp("served") / "registry", env=env) as served:
        yield served


@pytest.fixture(scope="module")
def address(home, registry, tmp_path_factory):
    """What `evalfleet view` printed."""
    with Project(tmp_path_factory.mktemp("view")) as project:
        view = project.start("view", env={"EVALFLEET_HOME": home})
        yield view.wait_until(lambda: view.stdout, "its address").strip()
        view.interrupt()
        assert "Traceback" not in view.wait().expect(0).stderr


def client(url):
    return httpx.Client(base_url=url.partition("/?")[0], trust_env=False, verify=False)


def test_view_says_what_to_do_without_a_local_store(project, served):
    assert "evalfleet run FILE" in project.read("view", code=2).stderr
    project.env = {"EVALFLEET_REGISTRY_URL": served.url.replace("//", "//user:secret@")}
    assert f"open {served.url} in a browser" in project.read("view", code=2).stderr
    assert not project.database.exists()


def test_views_address_signs_in_and_opens_only_pages(address):
    assert re.fullmatch(r"http://127\.0\.0\.1:\d+/\?key=\w{32}", address)
    key = address.partition("=")[2]
    with client(address) as http:
        assert [http.get(path).status_code for path in ("/healthz", "/", "/?key=stale")] == [200, 401, 401]
        assert http.get(address, headers={"host": "rebound.invalid"}).status_code == 403

        assert http.get(f"/fleet?a=%26&key={key}&b=").headers["location"] == "/fleet?a=%26&b="
        assert http.get("/").status_code == 200
        assert key not in str(dict(http.cookies))
        http.headers["Authorization"] = f"Bearer {key}"
        assert http.get("/fleet/v1/experiments").status_code == 404
        assert http.post("/fleet/v1/experiments", json={}).status_code == 404
        assert http.delete("/").status_code == 405


@pytest.mark.parametrize("path", ["//elsewhere.invalid/", "/%5Celsewhere.invalid", "/%09/elsewhere.invalid"])
def test_signing_in_leads_to_no_other_host(address, path):
    origin, _, key = address.partition("/?key=")
    with client(address) as http:
        location = http.post(origin + path, data={"key": key}).headers["location"]
    assert re.fullmatch(r"/(%5C|%09/)?elsewhere\.invalid/?", location)


@pytest.mark.parametrize("key", [KEY, READ_KEY])
def test_either_key_gives_a_cookie_that_opens_pages_and_no_route_of_the_api(served, key):
    with client(served.url) as http:
        assert http.get("/", params={"key": key}).status_code == 401
        assert http.get("/", headers={"Authorization": f"Bearer {key}"}).status_code == 200

        cookie = http.post("/", data={"key": key}).headers["set-cookie"]

        assert "HttpOnly" in cookie and "SameSite=lax" in cookie and "Secure" not in cookie
        assert key not in cookie
        assert [http.get(path).status_code for path in ("/", "/fleet", "/datasets")] == [200] * 3
        [value] = http.cookies.values()
        for headers in ({}, {"Authorization": f"Bearer {value}"}):
            for path in ("/fleet/v1/experiments", "/eval/v1/experiments", "/metrics"):
                assert http.get(path, headers=headers).status_code == 401
                assert http.post(path, headers=headers).status_code == 401


def test_only_a_cookie_that_a_key_signed_and_that_has_not_expired_counts(served):
    soon, past = int(time.time()) + 60, int(time.time()) - 60
    extended = token(KEY, past).replace(str(past), str(soon))
    tried = [token(KEY, soon), token(KEY, past), extended, token("an old key", soon), READ_KEY, "9" * 5000]
    with client(served.url) as http:
        answers = [http.get("/", headers={"cookie": f"evalfleet_{served.port}={one}"}) for one in tried]
    assert [answer.status_code for answer in answers] == [200, 401, 401, 401, 401, 401]


def test_the_form_refuses_other_sites_and_is_secure_behind_https(served):
    with client(served.url) as http:

        def post(headers, key=KEY):
            return http.post("/", data={"key": key}, headers=headers)

        assert post({"origin": "http://elsewhere.invalid"}).status_code == 403
        assert post({"sec-fetch-site": "same-site"}).status_code == 403
        assert post({}, "k" * 10_000).status_code == 413
        assert post({}, "").status_code == post({}, "é").status_code == 401
        assert not http.cookies
        for proxied in ({"x-forwarded-proto": "https"}, {"origin": served.url.replace("http", "https")}):
            assert "Secure" in post(proxied).headers["set-cookie"]


def test_every_page_has_the_strict_headers_and_none_is_in_the_apis_document(served):
    with client(served.url) as http:
        answers = [http.get("/"), http.get("/static/live.js"), http.post("/", data={"key": KEY})]
        answers += [http.get(path) for path in ("/", "/datasets/absent", "/?page=0")]
        paths = http.get("/openapi.json", headers={"Authorization": f"Bearer {KEY}"}).json()["paths"]

    assert [answer.status_code for answer in answers] == [401, 200, 303, 200, 404, 400]
    for answer in answers:
        policy = answer.headers["content-security-policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy
        assert answer.headers["x-content-type-options"] == "nosniff"
    assert answers[3].headers["cache-control"] == "no-store"
    assert {path for path in paths if "/v1/" not in path} == {"/healthz", "/metrics"}


@pytest.mark.browser
def test_a_shared_link_survives_signing_in_and_two_viewers_keep_their_own_cookies(
    page, served, address, expect
):
    page.goto(address)
    assert "key" not in page.url
    shared = f"{served.url}/?name=a%26b&status=failed#main"
    page.goto(shared)
    page.get_by_label("Key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("That key was refused.")
    page.get_by_label("Key").fill(READ_KEY)
    page.keyboard.press("Enter")

    expect(page.get_by_label("Eval")).to_have_value("a&b")
    assert page.url == shared
    assert page.evaluate("document.cookie") == ""

    page.get_by_role("button", name="Sign out").click()
    expect(page.get_by_role("heading")).to_have_text("Sign in")
    assert page.goto(shared).status == 401
    assert page.goto(address.partition("?")[0]).status == 200


@pytest.mark.browser
def test_the_list_follows_a_run_and_keeps_what_the_reader_picked(page, registry, address, expect):
    first = played(registry, [1, 1])
    page.clock.install()
    page.goto(address)
    picked = page.locator(f"#{first.id}").get_by_role("checkbox")
    picked.check()

    def refreshed(locator, text):
        def shown():
            page.clock.fast_forward(1000)
            return text in "".join(locator.all_inner_texts())

        wait_until(shown, repr(text))

    driver = Driver(registry, cases=2)
    row = page.locator(f"#{driver.id}")
    driver.dispatch()
    driver.commit(driver.claim("c0"))
    refreshed(row, "1 of 2 trials")
    driver.commit(driver.claim("c1"), score=0.0)
    registry.end(driver.id, None)
    refreshed(row, "Compare")

    expect(page.get_by_role("img", name="right, from 1.000 to 0.500 over 2 runs")).to_be_visible()
    expect(picked).to_be_checked()
    expect(picked).to_be_focused()
    page.context.set_offline(True)
    refreshed(page.get_by_role("status"), "Not updating")
    page.context.set_offline(False)
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    row.get_by_role("checkbox").check()
    page.get_by_role("button", name="Compare the two picked").click()
    page.wait_for_url(f"**/compare?baseline={first.id}&candidate={driver.id}")
