"""A process that falls silent is named."""

from cil_jax._devices import heartbeat


class Store(dict):
    def key_value_set(self, key, value, allow_overwrite):
        self[key] = value

    def key_value_dir_get(self, folder):
        return [(key, value) for key, value in self.items() if key.startswith(folder)]


def test_a_silent_process_is_named_but_not_a_slow_one_or_one_that_has_left():
    store = Store()
    watcher, slow, done, dead = (heartbeat.Heartbeat(store, process) for process in range(4))
    done.leave()
    done.beat()
    dead.beat()
    verdicts = []
    for beat in range(60):
        if beat % 20 == 0:
            slow.beat()
        verdicts.append(watcher.beat())
    assert verdicts == [[]] * 25 + [["3"]] * 35
