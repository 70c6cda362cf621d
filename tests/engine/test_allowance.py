import time

from snakemake_executor_plugin_gpuslots.engine.allowance import Allowance

from ..lab import until


def overdraw(allowance):
    with allowance.spending():
        end = time.thread_time() + 0.25
        while time.thread_time() < end:
            pass


def test_cheap_work_is_never_put_off_and_dear_work_is():
    allowance = Allowance(part=0)
    for _ in range(20):
        with allowance.spending():
            assert allowance.is_left()
    overdraw(allowance)
    assert not allowance.is_left()
    allowance.refill()
    assert allowance.is_left()


def test_time_pays_off_the_debt():
    allowance = Allowance(part=0.1)
    overdraw(allowance)
    assert until(allowance.is_left)
