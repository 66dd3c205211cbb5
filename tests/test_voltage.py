import numpy as np
import pandapower
import pytest
import torch
from helpers import seeded
from hypothesis import given
from hypothesis import strategies as st
from pandapower.networks import case33bw
from pettingzoo.test import parallel_api_test, parallel_seed_test

import hfmarl
from hfmarl import UserError, make_env
from hfmarl.worlds.feeder import BASE_OHMS, BUSES
from hfmarl.worlds.link import hop_tables
from hfmarl.worlds.power_flow import PowerFlow
from hfmarl.worlds.rollout import as_actor, play, random_actor
from hfmarl.worlds.settings import Site
from hfmarl.worlds.voltage import Voltage
from hfmarl.worlds.voltage_baselines import droop, no_control
from hfmarl.worlds.voltage_settings import VoltageSettings

SETTINGS = VoltageSettings()
SCENARIO = Voltage(SETTINGS)


def site(impedance, solar=0.9):
    return Site("feeder", {"impedance": impedance, "solar": solar})


def record_of(controller, *sites, episodes=32):
    return play(SCENARIO.world(sites), as_actor(controller), episodes, 12, seeded())


def test_the_nominal_feeder_has_its_published_lowest_voltage_and_losses():
    demand = torch.tensor([[bus.kva.real, bus.kva.imag] for bus in BUSES.values()], dtype=torch.float64).T / 1000
    solved = PowerFlow(torch.ones(1, dtype=torch.float64)).solve(demand[None, :, :, None], sweeps=12)[0, :, :, 0]
    phasors = {1: 1, **dict(zip(BUSES, torch.complex(*solved).tolist(), strict=True))}
    currents = {number: (phasors[bus.upstream] - phasors[number]) / bus.ohms for number, bus in BUSES.items()}
    losses = sum(abs(currents[number]) ** 2 * bus.ohms.real * BASE_OHMS for number, bus in BUSES.items())
    assert min(map(abs, phasors.values())) == pytest.approx(0.91309, abs=1e-5)
    assert 1000 * losses == pytest.approx(202.68, abs=0.01)


@pytest.mark.parametrize(("impedance", "solar", "tolerance"), [(1.0, 1.5, 1e-5), (2.5, 0.7, 3e-4)])
def test_played_steps_agree_with_pandapower(monkeypatch, impedance, solar, tolerance):
    """Random actions are the hardest case for a few sweeps from the last step's voltages."""
    world, drawn = SCENARIO.world([site(impedance, solar)]), []
    real_demand = world.demand
    monkeypatch.setattr(world, "demand", lambda load, *rest: drawn.append(load[0, :, 0]) or real_demand(load, *rest))
    states = play(world, random_actor(SCENARIO.layout), 1, 3, seeded()).states[..., 0].double().numpy()
    net, buses = case33bw(), np.array(SETTINGS.inverters) - 1
    net.line.length_km *= impedance
    pandapower.create_sgens(net, buses, p_mw=0)
    for step, load in enumerate(drawn):
        net.load.scaling = load[SCENARIO.zones].double().numpy()
        net.sgen.q_mvar, net.sgen.p_mw = states[:, 1, step], states[:, 2, step]
        pandapower.runpp(net, numba=False)
        np.testing.assert_allclose(states[:, 0, step], net.res_bus.vm_pu[buses].clip(0.9, 1.1), atol=tolerance)


@pytest.mark.parametrize("share", [-1, 1])
def test_an_overloaded_feeder_stays_within_the_public_bounds(share):
    scenario = Voltage(VoltageSettings(inverters=list(BUSES), rating=2.0, solar_spread=1.0))
    layout, world = scenario.layout, scenario.world([site(2.5, 1.5), site(2.5, 0.0)])
    record = play(world, lambda states, _: torch.full_like(states[:, :1], 9 * share), 16, 6, seeded())
    for bounds, values in zip(
        [*layout.variables, layout.reward], [*record.states.unbind(1), record.rewards], strict=True
    ):
        assert bounds.low - 1e-5 <= values.min() <= values.max() <= bounds.high + 1e-5


def test_the_reward_is_minus_deviation_and_effort():
    record = record_of(lambda state, _: torch.full_like(state[:, :, :1], 0.3), site(1.0))
    expected = 400 * (record.states[:, 0, 1:] - 1) ** 2 + 0.01 * 0.5**2
    torch.testing.assert_close(-record.rewards, expected)


def test_a_gain_that_suits_a_stiff_feeder_oscillates_on_a_weak_one():
    controller = droop(SETTINGS.rating, step_gain=16, deadband=0, smoothing=0.96, incremental=True)
    controlled, free = (record_of(each, site(0.5), site(2.0)) for each in (controller, no_control))
    stiff, weak = controlled.rewards.view(2, -1).mean(1) / free.rewards.view(2, -1).mean(1)
    assert stiff < 0.15
    assert weak > 2
    far_end = controlled.actions[9 + SETTINGS.inverters.index(18), 0, 4:]
    assert (far_end[1:] * far_end[:-1] < 0).float().mean() > 0.9


@pytest.mark.parametrize(
    ("incremental", "expected"), [(False, [0.1, -0.02, -0.2, 0.4]), (True, [0.1, -0.02, -0.6, 0.58])]
)
def test_droop_follows_its_curve(incremental, expected):
    controller = droop(0.6, step_gain=12, deadband=0.01, smoothing=0.5, incremental=incremental)
    state = torch.tensor([[[voltage, 0.2, 0] for voltage in (1.005, 1.02, 1.1, 0.95)]])
    assert controller(state, seeded()).flatten().tolist() == pytest.approx(expected, abs=1e-5)


def test_both_factors_show_in_an_inverters_own_transitions():
    world, layout = SCENARIO.world([site(0.5, 0.4), site(1.0, 1.2)]), SCENARIO.layout
    states = play(world, random_actor(layout, torch.arange(9).repeat(2)), 512, 12, seeded()).states
    rise, change = states[:, :2].diff(dim=2).flatten(2).unbind(1)
    slopes = ((rise * change).sum(1) / change.square().sum(1)).view(2, 9)[:, SETTINGS.inverters.index(18)]
    # The reactance from the substation to bus 18 is 9.14 Ω.
    assert slopes.tolist() == pytest.approx([0.5 * 9.14 / BASE_OHMS, 9.14 / BASE_OHMS], rel=0.08)
    solar = states[:, 2].mean((1, 2)).view(2, 9)
    assert solar.sum(1).tolist() == pytest.approx([0.4 * 3.715 / 2, 1.2 * 3.715 / 2], rel=0.06)
    assert (solar.amax(1) / solar.amin(1)).tolist() == pytest.approx([3, 3], rel=0.15)


def test_neighbours_follow_the_lines():
    layout = SCENARIO.layout
    near = {
        bus: [SETTINGS.inverters[at] for at in row[1:] if at >= 0]
        for bus, row in zip(SETTINGS.inverters, layout.neighbours, strict=True)
    }
    assert (near[3], near[6], near[14], near[33]) == ([6, 22, 25], [3, 10, 30], [10, 18], [30])


@given(st.lists(st.sampled_from(list(BUSES)), min_size=1, unique=True))
def test_any_inverters_make_one_tree_of_the_stated_size(buses):
    settings = VoltageSettings(inverters=buses)
    layout = Voltage(settings).layout
    edges = {(own, other) for own, *others in layout.neighbours.tolist() for other in others if other >= 0}
    assert edges == {(other, own) for own, other in edges}
    assert len(edges) == 2 * (len(buses) - 1)
    tables = hop_tables(layout.neighbours, len(buses))
    assert set(tables[-1][0].tolist()) >= set(range(len(buses)))
    assert all(table.shape[1] <= settings.slots_within(hops) for hops, table in enumerate(tables, 1))
    assert settings.sizes == (len(layout.variables), layout.actions.size, layout.context.shape[1])


def test_pettingzoo_accepts_the_environment():
    parallel_api_test(make_env("voltage", impedance=2), num_cycles=15)
    parallel_seed_test(lambda: make_env("voltage", inverters=[18], distractors=2), num_cycles=15)


@pytest.mark.parametrize("action", [[0.7], [float("nan")], [0.1, 0.1], 0.1, "high", None])
def test_the_environment_takes_only_an_action_within_its_box(action):
    env = make_env("voltage", inverters=[18])
    env.reset(seed=0)
    with pytest.raises(UserError, match="inverter_18 needs an action in Box"):
        env.step({"inverter_18": action})
    observations, *_ = env.step({"inverter_18": [-0.6]})
    assert env.observation_space("inverter_18").contains(observations["inverter_18"])
    assert observations["inverter_18"]["observation"][0, 1] == pytest.approx(-0.6)


def test_a_short_private_run_beats_plain_droop(tmp_path):
    short = {
        "train.rounds": 60,
        "train.episodes": 128,
        "discovery.episodes": 2048,
        "simulation.evaluation_steps": 21_600,
    }
    summary = hfmarl.simulate("voltage", short | {"simulation.threads": 1}, out=tmp_path).summary
    baselines = summary["baselines"]
    assert baselines["no_control"] < baselines["droop"] < baselines["incremental_droop"]
    assert summary["target"]["reward"] > baselines["droop"]
