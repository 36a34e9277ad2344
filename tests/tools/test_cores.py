from tools.experiments.cores import sum_seconds_by_category


def test_samples_are_classified_by_stack_and_waiting_is_excluded():
    stacks = """\
thread (1);main (a.py:1);_find_and_load (<frozen importlib._bootstrap>:1);<module> (b.py:1) 500
thread (1): MainThread;main (a.py:1);ThreadPool.parallel_for (thread_pool.py:9);visit (hist.py:1) 1000
thread (2): ooc-worker_0;encode (w.py:1) 1000
thread (1): MainThread;Workers.map_within (thread_pool.py:7);Condition.wait (threading.py:3) 7
thread (2): ooc-worker_0;run (threading.py:1);_worker (thread.py:9) 7
thread (1): MainThread;main (a.py:1);Grower.grow (grower.py:1) 250"""
    assert sum_seconds_by_category(stacks) == {"starting": 1, "workers": 4, "serial": 0.5}
