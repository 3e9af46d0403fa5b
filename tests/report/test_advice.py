"""The thresholds of each rule, on logs with chosen figures. test_planted_faults.py has the real runs."""

import pytest

from tests.report.logs import healthy, report_of, task
from tokenmill.core.workspace.budget import LIBRARY_BYTES, plan_budget
from tokenmill.tokenizer.words import chunk_table
from tokenmill.units import GB, MB


def kinds(stages, settings=None, **machine):
    return [advice["kind"] for advice in report_of(stages, settings, **machine)["advice"]]


def only(stages, settings=None, **machine):
    [advice] = report_of(stages, settings, **machine)["advice"]
    return advice


def unsplittable(*files):
    return {"select": {"unsplittable": [{"name": n, "bytes": size, "seconds": s} for n, size, s in files]}}


@pytest.mark.parametrize(
    "changed",
    [
        pytest.param({}, id="even shards"),
        pytest.param({"count": [task(12, MB)], "tokenize": [task(9, MB)]}, id="a small corpus while kernels compile"),
        pytest.param({"count": [task(9), *(task(0.4) for _ in range(7))]}, id="one task compiles for all"),
        pytest.param({"count": [task(3, cpu=0.1, read=0.4) for _ in range(8)]}, id="a busy machine"),
        pytest.param({"select": [task(5, read=0.9, write=0.05) for _ in range(8)]}, id="reading is decoding"),
        pytest.param({"select": [task(9, cpu=0.1, queued=0.9, read=0.9)]}, id="decoding on a busy machine"),
        pytest.param({"select": [task(20, cpu=0.19, read=0.9) for _ in range(8)]}, id="threads that share one core"),
        pytest.param({"download": [task(8, 2 * GB, cpu=0.1, read=0.9)]}, id="a fast download"),
        pytest.param({"download": [task(1, MB, cpu=0, read=0.9)]}, id="a short download"),
        pytest.param(
            {"download": [task(3, MB, cpu=0, read=0.9)], "train": [task(100)]}, id="a download that hardly counts"
        ),
        pytest.param({"count": [task(), task(cached=True), task(cached=True)], "train": [task(30)]}, id="a new file"),
        pytest.param({"count": [task(0.4) for _ in range(5)]}, id="a last round with one task"),
    ],
)
def test_a_healthy_run_gets_no_advice(changed):
    assert kinds(healthy(**changed)) == []


def test_slow_download():
    files = [task(10, 5 * MB, cpu=0.01, read=0.9), task(20, 15 * MB, label="b.jsonl", cpu=0.01, read=0.9)]
    advice = only(healthy(download=files))
    assert (advice["kind"], advice["stage"]) == ("slow_source", "download")
    assert all(part in advice["finding"] for part in ("90%", "20.0 MB", "999.5 kB/s", "b.jsonl"))


@pytest.mark.parametrize(("seconds", "size", "expected"), [(9, MB, ["slow_source"]), (1, MB, []), (9, 2 * GB, [])])
def test_slow_iterable(seconds, size, expected):
    facts = {"download": {"iterables": [{"name": "source 1 (generator)", "bytes": size, "seconds": seconds}]}}
    assert kinds(healthy(), facts=facts) == expected


def test_slow_network_folder_and_slow_workspace():
    assert kinds(healthy(select=[task(20, cpu=0.05, read=0.9, write=0) for _ in range(8)])) == ["slow_source"]
    assert kinds(healthy(count=[task(20, cpu=0.05, read=0.9, write=0) for _ in range(8)])) == ["slow_disk"]
    advice = only(healthy(tokenize=[task(20, cpu=0.05, read=0, write=0.9) for _ in range(8)]))
    assert "writing" in advice["finding"] and "--workspace" in advice["remedy"]


def test_an_unsplittable_file_is_named_only_if_it_leaves_workers_idle():
    alone = healthy(select=[task(6, 90 * MB)])
    advice = only(alone, facts=unsplittable(("all.jsonl.gz", 90 * MB, 6)))
    assert advice["kind"] == "unsplittable_file" and "all.jsonl.gz" in advice["finding"]
    assert kinds(alone, facts=unsplittable(("all.jsonl.gz", 90 * MB, 6)), workers=1, cores=1) == []
    many = unsplittable(*((f"{n}.gz", GB, 6) for n in range(8)))
    assert kinds(healthy(select=[task(6) for _ in range(8)]), facts=many) == []
    assert kinds(healthy(select=[task(0.2, MB)]), facts=unsplittable(("small.gz", MB, 0.2))) == []
    assert kinds(healthy(select=[task(4, MB, cpu=0.3)]), facts=unsplittable(("busy machine.gz", MB, 4))) == []


def test_an_unsplittable_file_of_an_earlier_run_is_not_blamed():
    stages = healthy(select=[task(60, GB, cached=True), task(0.5)])
    assert kinds(stages, facts=unsplittable(("old.gz", GB, 60))) == []


def test_a_giant_shard_gets_the_remedy_that_fits_its_cause():
    def stages():
        return healthy(count=[task(8, 2 * GB, label="big.parquet"), task(0.4), task(0.4)])

    advice = only(stages(), {"shard_size": "10GB"})
    assert advice["kind"] == "giant_shard" and "big.parquet holds 2.0 GB of 2.2 GB" in advice["finding"]
    assert "--shard-size 128MB" in advice["remedy"]
    assert "--max-characters" in only(stages())["remedy"]
    assert kinds(stages(), workers=1, cores=1) == []


@pytest.mark.parametrize(("tier", "expected"), [(1, []), (2, []), (3, ["tier_3"])])
def test_only_tier_3_is_advised_against_and_only_once(tier, expected):
    facts = {"tier": tier, "tier_reason": "no cut is safe"}
    assert kinds(healthy(), facts={"count": facts, "tokenize": facts}) == expected


def test_tier_3_advice_names_the_option_that_chose_the_tokenizer():
    facts = {"tokenize": {"tier": 3}}
    assert "--like" in only(healthy(count=[task(cached=True)]), facts=facts)["remedy"]
    assert "--tokenizer" in only(healthy(), {"new_tokens": 10}, facts=facts)["remedy"]
    assert "--tokenizer" in only({"tokenize": [task()]}, {"workers": 1}, workers=1, cores=1, facts=facts)["remedy"]


def test_cached_work_earns_no_advice():
    stages = {"count": [task(60, 2 * GB, cached=True, spilled=GB)], "train": [task(3)]}
    assert kinds(stages, facts={"count": {"tier": 3, "cache_resets": 4}}) == []


def test_each_sign_of_tight_memory():
    assert "spilled 3.0 GB" in only(healthy(merge=[task(spilled=3 * GB)]))["finding"]
    advice = only(healthy(), facts={"tokenize": {"cache_resets": 7}})
    assert "7 times" in advice["finding"] and "--memory 16GB" in advice["remedy"]
    assert "2 of 4 workers" in only(healthy(), workers=2, memory=GB)["finding"]
    assert "2 of 3 workers" in only(healthy(), {"workers": 3}, workers=2, memory=GB)["finding"]
    assert kinds(healthy(), {"workers": 2}, workers=2, memory=GB) == []


def test_memory_is_not_blamed_where_more_would_not_help():
    stages, facts = {"count": [task(spilled=GB) for _ in range(8)]}, {"tokenize": {"cache_resets": 7}}
    ample = 4 * chunk_table._HEADROOM * chunk_table._MOST_BYTES + LIBRARY_BYTES
    assert kinds(healthy(**stages), facts=facts, memory=ample) == []
    assert kinds(healthy(**stages), facts=facts, memory=ample - MB) == ["tight_memory"]
    assert kinds(healthy(merge=[task(spilled=GB)]), memory=ample) == ["tight_memory"]


def test_the_advised_memory_lets_every_worker_run():
    advice = only(healthy(), {"workers": 64}, workers=2, cores=64, memory=GB)
    gigabytes = int(advice["remedy"].split("--memory ")[1].partition("GB")[0])
    assert plan_budget(gigabytes * GB, 64).workers == 64 > plan_budget((gigabytes - 1) * GB, 64).workers


def test_idle_cores():
    advice = only(healthy(), {"workers": 1}, workers=1)
    assert advice["kind"] == "idle_cores" and "--workers 4" in advice["remedy"]


def test_tiny_shards():
    stages = {"count": [task(0.001, 100_000) for _ in range(1000)]}
    assert kinds(stages, {"shard_size": "100kB"}, between=0.15) == ["tiny_shards"]
    assert kinds(stages, {"shard_size": "100kB"}) == []
