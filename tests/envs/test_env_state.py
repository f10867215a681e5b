"""What an env carries between episodes, or draws from its spaces, is seeded, saved and restored."""

import enum
import logging
import threading
from collections import Counter, defaultdict, deque, namedtuple
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import assert_same_run, episodes, resume

from mex_torch.envs.carried_state import CarriedState
from mex_torch.envs.plain_data import Encoder, decode

pytestmark = pytest.mark.filterwarnings("error")

Stage = enum.Enum("Stage", ["EASY", "HARD"])


class Paying(gymnasium.Env):
    """Three steps, each of which pays `pay()`. `advance()` is called at each reset."""

    observation_space, action_space = spaces.Discrete(4), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.advance()
        self.t = 0
        return 0, {}

    def step(self, action):
        self.t += 1
        return self.t, float(self.pay()), self.t == 3, False, {}

    def advance(self):
        pass


class ClassDefault(Paying):
    level = 0

    def advance(self):
        self.level += 1

    def pay(self):
        return self.level


@dataclass
class Curriculum:
    recent: deque = field(default_factory=lambda: deque(maxlen=3))
    stage: Stage = Stage.EASY


class Containers(Paying):
    def __init__(self):
        self.visits, self.table = defaultdict(lambda: 1), np.zeros(3)
        self.alias, self.curriculum = [self.table], Curriculum()
        self.read = lambda table=self.table: table.sum()

    def advance(self):
        self.visits[len(self.visits) % 4, "cell"] += 1
        self.table += 1
        self.curriculum.recent.append(self.table[0])
        if self.table[0] > 2:
            self.curriculum.stage = Stage.HARD

    def pay(self):
        return (
            sum(self.visits.values())
            + self.read()
            + sum(self.curriculum.recent) * self.curriculum.stage.value
        )


Progress = namedtuple("Progress", ["episodes"])


@dataclass(slots=True)
class Task:
    wins: int = 0


class Helpers(Paying):
    def __init__(self):
        self.progress, self.schedule = Progress(0), {"level": 0, "curve": lambda level: 2 * level}
        self.tasks, self.scores = [Task() for _ in range(20)], [{"seen": 0}, {"seen": 0}]
        self.teacher = SimpleNamespace(log=logging.getLogger("teacher"), folder=Path(), lessons=0)

    def advance(self):
        self.progress = Progress(self.progress.episodes + 1)
        self.schedule["level"] += 1
        self.teacher.lessons += 1
        if self.progress.episodes % 3 == 1:
            self.task, self.score = (
                self.tasks[self.progress.episodes],
                self.scores[self.progress.episodes % 2],
            )
        self.task.wins += 1
        self.score["seen"] += 1

    def pay(self):
        wins = sum(index * task.wins for index, task in enumerate(self.tasks))
        return wins + self.scores[0]["seen"] + self.schedule["level"] + self.teacher.lessons


class Large(ClassDefault):
    """Too large to be copied at every reset."""

    def __init__(self):
        self.scores = list(range(2_000))


class Declared(Paying):
    """Its state is out of reach but through its methods."""

    def __init__(self):
        resets = []
        self.resets = lambda: resets

    def advance(self):
        self.resets().append(1)

    def pay(self):
        return len(self.resets())

    def state_dict(self):
        return {"resets": np.array(self.resets())}

    def load_state_dict(self, state):
        self.resets()[:] = state["resets"]


class Sampling(Paying):
    """It draws from a class's space, a part of its own, one in its constructor, and a new one."""

    goals = spaces.Box(0, 1)

    def __init__(self):
        self.nested = spaces.Dict(a=spaces.Tuple([spaces.Dict(b=spaces.Box(0, 1))]))
        self.offset = spaces.Box(0, 1).sample()

    def pay(self):
        drawn = self.goals.sample(), self.nested.sample()["a"][0]["b"], spaces.Box(0, 1).sample()
        return np.sum([*drawn, self.offset])


def normalised():
    return gymnasium.wrappers.NormalizeReward(ClassDefault())


@pytest.mark.parametrize("make", [ClassDefault, Containers, Helpers, Large, Declared, Sampling, normalised])
def test_a_resumed_run_equals_an_unbroken_one(train, make):
    whole, pieces = (train(make, steps=steps) for steps in (30, 14))
    for steps in (18, 25, 30):
        run = resume(pieces.run_dir, env=make, steps=steps)
    assert_same_run(whole.run_dir, pieces.run_dir)
    assert run.summary["eval_returns"] == whole.summary["eval_returns"]
    assert len({row["return"] for row in episodes(whole.run_dir)}) == 10


@pytest.mark.parametrize("make", [ClassDefault, Declared])
@pytest.mark.parametrize(("stopped_at", "levels"), [(12, [1, 2, 3, 4, 5, 6, 7]), (13, [1, 2, 3, 4, 6, 7])])
def test_a_new_instance_goes_on_from_the_level_reached(train, make, stopped_at, levels):
    folder = train(make(), steps=stopped_at).run_dir
    resume(folder, env=make(), steps=21)
    assert [row["return"] / 3 for row in episodes(folder)] == levels


class Holding(Paying):
    """It has a task in hand only after an episode's first step."""

    def advance(self):
        self.task = None

    def pay(self):
        self.task = Task() if self.t == 1 else None
        return self.t


class Promoted(ClassDefault):
    def __init__(self):
        self.task = None

    def advance(self):
        super().advance()
        if self.level == 3:
            self.task = Task()


def test_only_a_resume_warns_of_an_object_that_is_missing(train):
    train(Holding, steps=13)
    folder = train(Promoted, steps=13).run_dir
    with pytest.warns(UserWarning, match="task was made after its first reset"):
        resume(folder, env=Promoted, steps=15)


def test_what_is_this_processs_own_is_left_alone():
    class Client:
        def __init__(self):
            self.lock, self.sequence = threading.Lock(), 0

    def connected(port):
        env = ClassDefault()
        env.port, env.client = port, Client()
        state = CarriedState(env)
        env.reset()
        state.after_first_reset()
        return env, state

    (old, old_state), (new, new_state) = connected(1), connected(2)
    old.reset()
    old.client.sequence = 9
    new_state.restore(old_state.changes())
    assert (new.level, new.port, new.client.sequence) == (2, 2, 0)


def test_a_flag_that_stands_for_a_connection_is_not_restored(train):
    class Lazy(ClassDefault):
        def __init__(self):
            self.is_connected, self.connection = False, None

        def pay(self):
            if not self.is_connected:
                self.is_connected, self.connection = True, threading.Lock()
            return self.level + self.connection.locked()

    folder = resume(train(Lazy, steps=7).run_dir, env=Lazy, steps=12).run_dir
    assert [row["return"] / 3 for row in episodes(folder)] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**100, "text", b"", b"\xff", ("list", 1), {1: {2}}, frozenset([3])],
        deque([Counter("aab")], maxlen=2),
        defaultdict(list, a=[Stage.HARD]),
        [np.float32(0.1), np.array(["ab"]), np.zeros((0, 2)), np.arange(6).reshape(2, 3).T, torch.ones(2)],
    ],
)
def test_plain_data_come_back_from_a_checkpoint_as_they_were(tmp_path, value):
    torch.save(Encoder().encode(value), tmp_path / "file")
    assert repr(decode(torch.load(tmp_path / "file", weights_only=True))) == repr(value)
