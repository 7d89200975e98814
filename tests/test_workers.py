from kh_jax.workers import map_on_cores


def test_workers_keep_the_order_of_their_jobs():
    assert list(map_on_cores(abs, range(-20, 0), workers=2)) == list(range(20, 0, -1))
