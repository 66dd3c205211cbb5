import pytest
from rig import Federation, free_ports, small

from hfmarl.deployment.planning import write_deployment
from hfmarl.runs.settings_file import load_settings


@pytest.mark.usefixtures("brisk")
def test_traffic_trains_on_devices_and_reaches_the_target(tmp_path):
    settings = load_settings("traffic", small({"scenario.grid": 2, "sites.sources": [5.0], "train.rounds": 2}), None)
    write_deployment(settings, tmp_path / "deployment", port=free_ports())
    with Federation(tmp_path / "deployment") as federation:
        federation.start(0, 1)
        federation.finish()
        source, target = (head.state.head for head in federation.heads.values())
        assert source.segments["actor_direct"].abs().sum() > 0
        assert target.weights_by_role().equal(source.weights_by_role())
        assert all(federation.rigs[f"device-0-{index}"].device.status()["updates"] > 0 for index in range(2))
