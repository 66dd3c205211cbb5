import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import typer
from helpers import make_schema, seeded, wireless
from typer.testing import CliRunner

from hfmarl import HfmarlError, UserError, load_policy, make_env
from hfmarl.cli.export import export
from hfmarl.runs import export as exporting
from hfmarl.runs.directory import Run
from hfmarl.runs.export import export_policy
from hfmarl.runs.policy import save_policy
from hfmarl.worlds.contract import Variable

ROOT = Path(__file__).parents[1]
CLIENT = ROOT / "clients" / "act_without_torch.py"
ExportedPolicy = runpy.run_path(CLIENT)["ExportedPolicy"]
VARIABLES = (Variable("dropped", 0, 1), Variable("volts", 200, 260), Variable("load", -3, 5))


def invented_schema(*, kept=("volts", "load"), factors=("load", "reward"), **changes):
    """Bounds unlike wireless's, where most scaling mistakes would not show."""
    schema = make_schema(wireless(grid=2).layout)
    level = schema.factor_model.factors[0].model_dump()
    bounds = {variable.name: vars(variable) for variable in (*VARIABLES, Variable("reward", -10, 0))}

    def factor(name, effect):
        return level | bounds[name] | {"mechanisms": [level["mechanisms"][0] | {"effect": effect}]}

    fields = {
        "roles": ("north", "south"),
        "variables": VARIABLES,
        "reward": Variable("reward", -10, 0),
        "masks": {"dropped": (), "volts": (), "load": (), "reward": kept},
        "factor_model": {"factors": [factor(name, effect) for effect, name in enumerate(factors)]},
        "slots": (1, 3),
        "context": 2,
        "actions": 4,
    }
    return schema.model_validate(dict(schema.model_dump(), **fields | changes))


def run_with(weights, schema, folder):
    """A finished run with these weights: a row for each role, then the default."""
    folder.mkdir()
    (folder / "run.json").touch()
    (folder / "summary.json").touch()
    factors = {"old": torch.zeros(len(schema.factors)), "new": torch.full((len(schema.factors),), 0.5)}
    save_policy(
        Run(folder), schema, by_role=weights[:-1], default=weights[-1], segments={}, factors=factors, target="new"
    )
    return folder


def random_weights(schema, shared=()):
    weights = 0.5 * torch.randn(len(schema.roles) + 1, schema.actor.size, generator=seeded())
    weights[:, schema.actor.direct.size :] *= 8
    for segment in schema.segments:
        if segment.name in shared:
            weights[:, segment.place] = weights[0, segment.place].clone()
    return weights


def by_hand(schema, weights, seen, factors):
    """The actor for one observation, in float64 and with none of the product's arithmetic."""
    unread = weights.tolist()

    def take(rows, columns):
        return np.array([unread.pop(0) for _ in range(rows * columns)]).reshape(rows, columns)

    def layer(outputs, inputs, constants):
        return take(outputs, len(inputs)) @ inputs + take(outputs, len(constants)) @ constants

    def scaled(value, variable):
        return np.interp(value, [variable.low, variable.high], [-1, 1])

    state = [
        scaled(value, variable) * present
        for slot, present in zip(seen["observation"], seen["occupied"], strict=True)
        for value, variable in zip(slot, VARIABLES, strict=True)
        if variable.name in schema.masks["reward"]
    ]
    constants = [*seen["context"], *map(scaled, factors, schema.factors), 1]
    direct = layer(schema.actions, state, constants)
    for width in schema.hidden:
        state, constants = np.maximum(0.1 * layer(width, state, constants), 0), [1]
    odds = np.exp(direct + 0.1 * layer(schema.actions, state, constants)) * seen["action_mask"]
    return odds / odds.sum()


@pytest.mark.parametrize(
    ("changes", "shared"),
    [
        ({}, ()),
        ({}, ("actor_deep",)),
        ({}, ("actor_direct",)),
        ({}, ("actor_direct", "actor_deep")),
        ({"hidden": (5, 1, 3)}, ()),
        ({"roles": ("only",)}, ()),
        ({"factors": ()}, ("actor_deep",)),
        ({"kept": (), "factors": ("reward",)}, ("actor_deep",)),
        ({"kept": (), "factors": (), "context": 0}, ()),
        ({"kept": (), "factors": (), "context": 0}, ("actor_direct", "actor_deep")),
    ],
)
def test_the_file_computes_the_actor(tmp_path, changes, shared):
    schema, random = invented_schema(**changes), np.random.default_rng(0)
    weights, rows = random_weights(schema, shared), 12
    path = export_policy(run_with(weights, schema, tmp_path / "run"))
    onnx.checker.check_model(path, full_check=True)
    inputs = {
        "observation": random.uniform([0, 200, -3], [1, 260, 5], (rows, 3, 3)).astype(np.float32),
        "occupied": random.integers(2, size=(rows, 3), dtype=np.int8),
        "context": random.uniform(-1, 1, (rows, schema.context)).astype(np.float32),
        "action_mask": random.integers([0, 0, 1, 0], 2, (rows, 4), dtype=np.int8),
        "role": np.arange(rows) % len(weights),
        "factors": random.uniform(-3, 0, (rows, len(schema.factors))).astype(np.float32),
    }
    (probabilities,) = ExportedPolicy(path).session.run(["probabilities"], inputs)
    for row in range(rows):
        seen = {name: values[row] for name, values in inputs.items()}
        expected = by_hand(schema, weights[seen["role"]], seen, seen["factors"])
        np.testing.assert_allclose(probabilities[row], expected, atol=1e-5)
    assert not probabilities[inputs["action_mask"] == 0].any()


def test_the_file_names_agents_factors_and_sites(tmp_path):
    schema = invented_schema()
    path = export_policy(run_with(random_weights(schema), schema, tmp_path / "run"))
    assert {entry.key: json.loads(entry.value) for entry in onnx.load(path).metadata_props} == {
        "format": 1,
        "schema": schema.digest,
        "agents": ["north", "south"],
        "default_role": 2,
        "variables": ["dropped", "volts", "load"],
        "factors": ["load", "reward"],
        "sites": {"old": {"load": 1.0, "reward": -5.0}, "new": {"load": 3.0, "reward": -2.5}},
        "target": "new",
    }


def test_a_shared_segment_is_stored_once(tmp_path, trained_run):
    stored = onnx.load(export_policy(trained_run, tmp_path / "policy.onnx")).graph.initializer
    features, actions, (hidden,) = 9 * 2 + 8 + 1 + 1, 5, trained_run.settings.model.hidden
    weights = (16 + 1) * features * actions + features * hidden + (hidden + 1) * actions
    assert weights <= sum(np.prod(tensor.dims) for tensor in stored) < weights + 20


@pytest.mark.parametrize(("grid", "new_graph", "factors"), [(3, False, {"queue_2": 0.1}), (4, True, None)])
def test_greedy_actions_are_load_policys(tmp_path, trained_run, grid, new_graph, factors):
    exported = ExportedPolicy(export_policy(trained_run, tmp_path / "p.onnx"), factors=factors, new_graph=new_graph)
    policy, env = load_policy(trained_run, new_graph=new_graph), make_env("wireless", grid=grid)
    observations, _ = env.reset(seed=0)
    while env.agents:
        actions = {agent: policy.act(agent, seen, greedy=True, factors=factors) for agent, seen in observations.items()}
        assert {agent: exported.act(agent, seen, greedy=True) for agent, seen in observations.items()} == actions
        observations, *_ = env.step(actions)
    with pytest.raises(ValueError, match="not finite"):
        exported.act("user_0", observations["user_0"] | {"context": np.full(8, np.nan)})


def test_the_example_earns_the_runs_reward_without_torch(tmp_path, trained_run):
    path, imports = export_policy(trained_run, tmp_path / "policy.onnx"), tmp_path / "imports"
    words = [sys.executable, "-X", "importtime", CLIENT, path, "--seed", "0"]
    env, rewards = make_env("wireless", arrival=0.65), []
    with (
        imports.open("w") as log,
        subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True) as client,
    ):
        for episode in range(80):
            observations, _ = env.reset(seed=episode)
            while env.agents:
                for agent, seen in observations.items():
                    print(json.dumps({"agent": agent, **seen}, default=np.ndarray.tolist), file=client.stdin)
                client.stdin.flush()
                observations, earned, *_ = env.step({agent: int(client.stdout.readline()) for agent in observations})
                rewards += earned.values()
    assert client.returncode == 0
    assert np.mean(rewards) == pytest.approx(trained_run.summary["target"]["reward"], abs=0.012)
    packages = {line.split("|")[-1].strip().split(".")[0] for line in imports.read_text().splitlines()}
    assert "onnxruntime" in packages
    assert not packages & {"torch", "hfmarl", "onnx"}


@pytest.mark.parametrize("loader", ["export", "client"])
def test_telemetry_is_off_before_onnxruntime_loads(tmp_path, quick_run, monkeypatch, loader):
    class Spy:
        def find_spec(self, name, *_):
            if name == "onnxruntime":
                raise RuntimeError(os.environ.get("ORT_DISABLE_TELEMETRY"))

    monkeypatch.setattr(exporting, "find_spec", bool)
    monkeypatch.delitem(sys.modules, "onnxruntime")
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    monkeypatch.setattr(sys, "meta_path", [Spy(), *sys.meta_path])
    with pytest.raises(RuntimeError, match=r"^1$"):
        export_policy(quick_run, tmp_path / "policy.onnx") if loader == "export" else runpy.run_path(CLIENT)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_the_benchmark_runs_without_torch(tmp_path, quick_run):
    path = export_policy(quick_run, tmp_path / "policy.onnx")
    printed = subprocess.check_output([sys.executable, ROOT / "benchmarks" / "inference.py", path, "--steps", "10"])
    assert json.loads(printed).items() >= {"torch_loaded": False, "file_bytes": path.stat().st_size}.items()


@pytest.mark.parametrize("masked_logit", [0.0, float("nan")])
def test_a_file_that_disagrees_with_torch_is_not_kept(tmp_path, quick_run, monkeypatch, masked_logit):
    monkeypatch.setattr(exporting, "MASKED_LOGIT", masked_logit)
    with pytest.raises(HfmarlError, match="differ from torch's"):
        export_policy(quick_run, tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())


def test_a_policy_too_large_for_onnx_is_refused(tmp_path, quick_run, monkeypatch):
    monkeypatch.setattr(exporting, "LARGEST_WEIGHT_BYTES", 100)
    with pytest.raises(UserError, match=r"model\.hidden"):
        export_policy(quick_run, tmp_path / "policy.onnx")


def command(*words):
    app = typer.Typer()
    app.command()(export)
    return CliRunner().invoke(app, [str(word) for word in words], catch_exceptions=False)


def test_the_command_may_be_repeated_and_spares_other_files(tmp_path, quick_run):
    run = shutil.copytree(quick_run, tmp_path / "run")
    path, before = run / "policy.onnx", set(run.iterdir())
    assert str(path) in command(run).stdout
    assert json.loads(command(run, "--json").stdout) == {"file": str(path), "bytes": path.stat().st_size}
    assert set(run.iterdir()) == before | {path}
    assert command(run, "--out", tmp_path / "new" / "folder" / "p.onnx").exit_code == 0
    assert (tmp_path / "new" / "folder" / "p.onnx").read_bytes() == path.read_bytes()
    path.write_bytes(b"precious")
    for words, message in [
        ([run], "exists and differs"),
        ([run, "--out", tmp_path], "is a folder"),
        ([run, "--out", path / "p.onnx"], "Cannot write"),
        ([tmp_path], "holds no run"),
    ]:
        result = command(*words)
        assert result.exit_code == 2
        assert message in result.stderr
    assert path.read_bytes() == b"precious"


@pytest.mark.parametrize("package", ["onnx", "onnxruntime"])
def test_a_missing_extra_gets_the_install_command(tmp_path, quick_run, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(UserError, match="pip install onnx onnxruntime"):
        export_policy(quick_run, tmp_path / "policy.onnx")
