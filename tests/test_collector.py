import gc

from tokenmill.core.collector import no_collections


def test_the_collector_comes_back_when_the_last_of_two_overlapping_blocks_ends():
    first, second = no_collections(), no_collections()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert not gc.isenabled()
    second.__exit__(None, None, None)
    assert gc.isenabled()


def test_a_collector_that_the_program_turned_off_stays_off():
    gc.disable()
    try:
        with no_collections():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_what_the_program_has_frozen_stays_so_and_nothing_else_is():
    def frozen_after_many_objects():
        with no_collections():
            made = [[] for _ in range(5000)]
        assert gc.is_tracked(made[0])
        return gc.get_freeze_count()

    gc.unfreeze()
    assert frozen_after_many_objects() == 0
    gc.freeze()
    try:
        assert frozen_after_many_objects() > 10_000
    finally:
        gc.unfreeze()
