"""What a release stored opens in every later one. Each folder in `stored` was written by that release."""

import json
import shutil
from pathlib import Path

import pytest

import hfmarl
from hfmarl.deployment.bundle import Bundle, load_bundle
from hfmarl.deployment.device_ledger import DeviceLedger
from hfmarl.deployment.device_model import DeviceModel
from hfmarl.deployment.head_store import HeadStore


@pytest.fixture(params=sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda path: path.name)
def stored(request, tmp_path):
    return Path(shutil.copytree(request.param, tmp_path / "stored"))


def test_a_run_acts_and_resumes_to_the_same_result(stored):
    run = stored / "run"
    before = json.loads((run / "summary.json").read_bytes())
    policy, observations = hfmarl.load_policy(run), hfmarl.make_env("wireless", grid=1).reset(seed=0)[0]
    assert policy.act("user_0", observations["user_0"]) in (0, 4)
    for name, found in before["factors"]["target"].items():
        assert policy.factors["target"][name] == pytest.approx(found["estimate"])
    (run / "summary.json").unlink()
    max(run.glob("checkpoints/*")).unlink()
    after = hfmarl.resume(run).summary
    assert all(after[key] == before[key] for key in ("schema", "masks", "follower_updates"))
    assert after["privacy"] == pytest.approx(before["privacy"])
    assert after["target"]["reward"] == pytest.approx(before["target"]["reward"], abs=0.03)


def test_a_device_keeps_its_ledger_and_policy_and_its_head_the_same_schema(stored):
    bundle = load_bundle(stored / "device-0-0", Bundle)
    ledger = DeviceLedger(bundle)
    assert ledger.read().upload.end_slot == ledger.next_slot > 0
    assert hfmarl.privacy_status(bundle.folder)["sites"]["site_0"]["epsilon_spent"] == 4
    model = DeviceModel(bundle, None, ledger)
    model.restore(None)
    record, head, _ = HeadStore(load_bundle(stored / "head-0", Bundle)).load()
    assert (record.round, model.version, model.schema.digest) == (3, int(head.version), head.schema.digest)
