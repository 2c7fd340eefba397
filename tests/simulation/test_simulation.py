from collections import Counter
from dataclasses import replace

import pytest

from node.cluster import replay
from tests.simulation.world import simulate


def test_a_quick_share_of_schedules():
    outcomes = sum(map(simulate, range(30)), Counter())
    refused = sum(count for outcome, count in outcomes.items() if outcome.startswith("refused"))
    assert outcomes["answered across plans"] >= 10 and 0 < refused < outcomes["answered"]


def test_a_request_that_loses_plan_after_plan_is_told_what_to_do():
    assert simulate(906)["refused: node_lost"]


def test_a_seed_repeats_its_run():
    assert simulate(3) == simulate(3)


def test_it_notices_a_replay_that_repeats_a_token_and_names_the_seed(monkeypatch):
    def forgetful(value, **changes):
        if len(changes.get("tokens", ())) > getattr(value, "prompt_length", 0):
            changes["tokens"] = changes["tokens"][:-1]
        return replace(value, **changes)

    monkeypatch.setattr(replay, "replace", forgetful)
    with pytest.raises(AssertionError, match="scripts/simulate --first"):
        list(map(simulate, range(30)))
