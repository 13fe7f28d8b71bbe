"""tests/releases/test_cuda_figures.py holds the arena against ORT's own."""

from attnc.reports.arena import Arena

MIB = 1 << 20


def test_freed_neighbours_serve_a_larger_request():
    arena = Arena()
    arena.release(arena.allocate(700 * MIB))
    arena.end_run()
    chunks = [arena.allocate(200 * MIB) for _ in range(4)]
    for chunk in chunks[:3]:
        arena.release(chunk)
    arena.allocate(600 * MIB)
    assert arena.reserved == 1024 * MIB


def test_a_request_that_fits_no_region_adds_the_next_power_of_two():
    arena = Arena()
    arena.release(arena.allocate(700 * MIB))
    arena.allocate(1100 * MIB)
    assert arena.reserved == (1024 + 2048) * MIB


def test_what_a_run_has_used_joins_the_rest_only_when_it_ends():
    for ends, regions in ((False, 2), (True, 1)):
        arena = Arena()
        arena.release(arena.allocate(600 * MIB))
        if ends:
            arena.end_run()
        arena.allocate(900 * MIB)
        assert arena.reserved == regions * 1024 * MIB
