import os

from fundus.core.parallel import map_in_processes


def test_process_map_keeps_the_order_and_uses_other_processes(monkeypatch):
    monkeypatch.setenv("FUNDUS_CORES", "4")
    squares, pids = zip(*map_in_processes(lambda number: (number**2, os.getpid()), range(1000), 1000), strict=True)
    assert list(squares) == [number**2 for number in range(1000)]
    assert os.getpid() not in pids
