"""The routes behind the web page, without a browser."""

from server.support import user

CHAT = "/v1/chat/completions"


def test_the_page_and_its_files_are_served(server):
    page = server.request("/")
    assert page.headers["Content-Type"].startswith("text/html")
    assert "default-src 'self'" in page.headers["Content-Security-Policy"]
    assert server.request("/", method="HEAD").status == 200
    assert server.request("/page/main.js").headers["Content-Type"].startswith("text/javascript")
    for missing in ("", "absent.js", "meson.build"):
        assert server.request(f"/page/{missing}").status == 404


def test_stats_keep_the_latest_replies_in_order(server):
    for length in range(1, 260):
        server.call("/completion", {"prompt": "q" * length, "n_predict": 2})
    stats = server.call("/stats")
    assert [reply["prompt_tokens"] for reply in stats["replies"]] == list(range(4, 260))
    assert stats["replies"][-1]["generation_speed"] > 0
    assert (stats["loaded"]["device"], stats["loaded"]["context"]) == ("cpu", 4096)


def test_a_key_sees_only_its_own_replies_and_wakes_nothing(serve, scripted):
    server = serve("--models-dir", scripted.parent, "--api-key", "one,two")
    one, two = ({"Authorization": f"Bearer {key}"} for key in ("one", "two"))
    assert server.request("/stats").status == 401
    assert server.call("/stats", headers=one)["loaded"] is None
    assert server.call("/models", headers=one)["data"][0]["status"]["value"] == "unloaded"
    server.call(CHAT, {"messages": user("Hi")}, one)
    assert [len(server.call("/stats", headers=key)["replies"]) for key in (one, two)] == [1, 0]
