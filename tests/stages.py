"""Running the first stages of the chain, for tests of what they hand on."""

from importlib import import_module

from tokenmill.corpus.sources.arguments import listed_sources
from tokenmill.flows.plan import make_plan
from tokenmill.job import make_job
from tokenmill.tasks import Results
from tokenmill.tasks.select import check_rows


def plan_of(run, source, like=None, hub_token=None, *, flow="train", **settings):
    """It refuses what users are refused."""
    job = make_job({"sources": listed_sources(source), "workspace": str(run.workspace.root), **settings})
    return make_plan(flow, job, reserved=0, like=like, saves=False, hub_token=hub_token)


def perform(run, plan, *stages, earlier=()):
    results = Results(tuple(earlier))
    for name in stages:
        with run.stage(name) as log:
            result = import_module(f"tokenmill.tasks.{name}").perform(run, plan, results)
            log.facts |= result.facts()
        results = results.adding(result)
        check_rows(plan, results)
    return results
