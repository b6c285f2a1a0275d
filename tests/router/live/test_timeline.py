from pdserve.common.registry.records import Assignment
from pdserve.common.settings import Role, RouterSettings
from tests.router.live.rig import Rig


def test_a_sample_sums_each_role_and_leaves_out_the_last_words_of_a_lost_node():
    rig = Rig()
    prefill = rig.add("p", "prefill", waiting=3, prompt_tokens_computed=5000)
    rig.add("d1", "decode", running=10, kv_blocks_in_use=250)
    rig.add("d2", "decode", running=20, kv_blocks_in_use=500)
    rig.add("d3", "decode", running=99, kv_blocks_in_use=999).unreachable = "it died"
    rig.tick()
    prefill.report.prompt_tokens_computed += 800
    rig.tick()
    first, second = rig.figures()["samples"]
    assert [sample["pools"]["prefill"]["prompt_tokens_per_s"] for sample in (first, second)] == [0, 400]
    decode = second["pools"]["decode"]
    assert (decode["ready"], decode["running"], decode["kv_blocks_in_use"], decode["kv_blocks"]) == (2, 30, 750, 2000)
    assert second["unready"] == 1


def test_a_page_is_sent_only_what_is_new_to_it():
    rig = Rig()
    view, start = rig.add("n", "prefill"), rig.time
    rig.tick(2)
    view.assignment = Assignment(Role.DECODE)
    rig.tick(2)
    rig.views.clear()
    rig.tick()
    assert rig.figures()["nodes"][0]["spans"] == [[start + 2, "prefill"], [start + 6, "decode"], [start + 10, "gone"]]
    news = rig.figures(since=start + 6)
    assert [sample["time"] for sample in news["samples"]] == [start + 8, start + 10]
    assert news["nodes"][0]["spans"] == [[start + 10, "gone"]]


def test_history_is_bounded_however_nodes_come_go_and_switch():
    rig = Rig()
    flapping = rig.add("flapping", "prefill")
    for number in range(2000):
        flapping.assignment = Assignment([Role.PREFILL, Role.DECODE][number % 2])
        del rig.views[1:]
        rig.add(f"brief-{number}", "mixed")
        rig.tick()
    figures = rig.figures()
    assert (len(figures["samples"]), len(figures["nodes"]), len(figures["nodes"][0]["spans"])) == (1800, 202, 100)
    rig.tick(1802)
    assert [node["id"] for node in rig.figures()["nodes"]] == ["flapping", "brief-1999"]


def test_samples_stay_in_order_when_the_clock_is_set_back():
    rig = Rig()
    rig.tick()
    seen = rig.figures()["time"]
    rig.time -= 500
    rig.tick()
    assert len(rig.figures(since=seen)["samples"]) == 1


def test_latency_is_that_of_the_last_10_seconds_judged_as_goodput_is():
    rig = Rig()
    for ttft_s, itls_s, failed in [
        (0.1, [0.01] * 99 + [0.5], False),
        (0.2, [0.01] * 98 + [0.5], False),
        (0.3, [], False),
        (0.4, [0.02], True),
        (2.0, [0.02], False),
    ]:
        rig.latencies.first_token(rig.time, ttft_s)
        rig.latencies.ended(rig.time, ttft_s, itls_s, failed=failed)
    rig.tick(6)
    *_, fresh, expired = (sample["latency"] for sample in rig.figures()["samples"])
    assert fresh == {"ttft_ms": [300, 2000], "gap_ms": [20, 500], "ended": 5, "attainment": 0.4}
    assert expired == {"ttft_ms": None, "gap_ms": None, "ended": 0, "attainment": None}


def test_without_an_slo_there_is_no_attainment():
    rig = Rig(RouterSettings())
    rig.latencies.ended(rig.time, 0.1, [0.01], failed=False)
    rig.tick()
    assert rig.figures()["samples"][0]["latency"]["attainment"] is None
