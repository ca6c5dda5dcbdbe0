"""The parts of Ray that the buffer uses, in this process. Every call runs at once, on copies."""

import pickle
import shutil
import threading
from functools import partial
from types import SimpleNamespace

from ray.exceptions import GetTimeoutError, RayActorError, RayTaskError

NEVER = SimpleNamespace(error=GetTimeoutError())


def _run(function, arguments):
    try:
        answer = function(*pickle.loads(pickle.dumps(arguments)))
    except Exception as error:
        return SimpleNamespace(error=RayTaskError("call", "traceback", error))
    return SimpleNamespace(error=None, answer=pickle.loads(pickle.dumps(answer)))


class Handle:
    def __init__(self, instance, error=None, is_stuck=False):
        self.instance, self.error, self.is_stuck = instance, error, is_stuck
        # The methods whose next call takes effect, but is answered too late.
        self.late = set()
        self._lock = threading.Lock()

    def __getattr__(self, method):
        def remote(*arguments):
            with self._lock:
                if self.error or self.is_stuck:
                    return SimpleNamespace(error=self.error) if self.error else NEVER
                answer = _run(getattr(self.instance, method), arguments)
                if method in self.late:
                    self.late.remove(method)
                    return NEVER
                return answer

        return SimpleNamespace(remote=remote)


class FakeRay:
    REPLACED = "remote get wait kill nodes get_actor is_initialized get_runtime_context"

    def __init__(self):
        self.is_running, self.can_schedule, self.actors, self.starts = True, True, {}, 0
        # By each node's name, which is also its address.
        self.resources, self.labels = {"a": {"CPU": 1}}, {}
        # That of each task, and of each actor.
        self.runtime_envs = []

    def nodes(self):
        names = {"NodeManagerHostname", "NodeManagerAddress"}
        return [
            dict.fromkeys(names, name)
            | {"NodeID": name * 56, "Alive": True, "Resources": has}
            | {"Labels": self.labels.get(name, {})}
            for name, has in self.resources.items()
        ]

    def remote(self, target=None, **defaults):
        if target is None:
            return partial(self.remote, **defaults)

        def options(name=None, **given):
            def launch(*arguments):
                self.runtime_envs.append((defaults | given).get("runtime_env"))
                return self._launch(name, target, arguments) if name else _run(target, arguments)

            return SimpleNamespace(remote=launch)

        return SimpleNamespace(options=options)

    def _launch(self, name, target, arguments):
        self.starts += 1
        try:
            handle = (
                Handle(target(*arguments)) if self.can_schedule else Handle(None, is_stuck=True)
            )
        except Exception as error:
            handle = Handle(None, RayActorError(None, f"The actor died.\n{error}"))
        self.actors[name] = handle
        return handle

    def get(self, reference, timeout=None):
        if isinstance(reference, list):
            return [self.get(each) for each in reference]
        if reference.error:
            raise reference.error
        return reference.answer

    def wait(self, references, timeout):
        return [each for each in references if each is not NEVER], None

    def kill(self, handle):
        """The directory is left as it is at this moment, and not as closing leaves it."""
        instance, handle.instance = handle.instance, None
        handle.error = RayActorError(None, "It died.")
        if instance is None or instance._store.is_closed:
            return
        root = instance._store.root
        if root.exists():
            shutil.copytree(root, root.with_name("as-killed"))
        instance.storage.close()
        if root.with_name("as-killed").exists():
            shutil.rmtree(root, ignore_errors=True)
            root.with_name("as-killed").rename(root)

    def get_actor(self, name, namespace):
        if self.actors[name].error:
            raise ValueError(name)
        return self.actors[name]

    def is_initialized(self):
        return self.is_running

    def get_runtime_context(self):
        return SimpleNamespace(get_node_id=lambda: "node", get_job_id=lambda: "job")


def handle_of(rb, number):
    return rb._supervisor._members[number].actor


def actor_of(rb, number):
    return handle_of(rb, number).instance


def held(rb):
    actors = [actor_of(rb, number) for number in range(len(rb.shards))]
    return [actor[:]["step"].tolist() if len(actor) else [] for actor in actors]


def pass_time(rb, checks=6):
    """The supervisor has no thread here, so this makes its checks."""
    for _ in range(checks):
        rb._supervisor._check_all()
