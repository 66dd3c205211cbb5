"""Writes a deployment: the operator's own folder, and a bundle for each head, device and hub."""

import secrets
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError
from torch import Tensor

from hfmarl.causal.masks import require_masks_fit
from hfmarl.deployment.bundle import Bundle, DeployedSettings, DeviceBundle, HeadBundle, Members, SiteBundle
from hfmarl.deployment.credentials import Authority, require_host_name
from hfmarl.deployment.device_ledger import DeviceLedger
from hfmarl.deployment.endpoint import Address
from hfmarl.deployment.head_store import HeadRecord, HeadStore, new_head
from hfmarl.errors import RefusedMessageError, UserError, suggest
from hfmarl.federation.averaging import head_graph
from hfmarl.federation.schema import Schema
from hfmarl.runs import storage
from hfmarl.runs.directory import Run
from hfmarl.runs.policy import load_model
from hfmarl.runs.settings import Settings
from hfmarl.worlds.registry import build_scenario
from hfmarl.worlds.settings import Site, read_site

OPERATOR = "operator"
DEFAULT_HOST, DEFAULT_PORT = "127.0.0.1", 9400
PORTS_PER_SITE = 3
MAX_BUNDLES = 20_000


class Plan(BaseModel):
    """The operator's record. With the authority's key beside it, it never goes to a member."""

    federation: str
    settings: DeployedSettings
    port: int
    hosts: dict[str, str]
    sites: list[str]
    revoked_keys: list[str] = []

    @classmethod
    def read(cls, folder: Path) -> "Plan":
        if not (folder / OPERATOR / "plan.json").is_file():
            raise UserError(f"{folder} is not a deployment: it has no {OPERATOR}/plan.json. See `hfmarl deploy init`.")
        try:
            return cls.model_validate(storage.read_json(folder / OPERATOR / "plan.json"))
        except ValidationError:
            raise storage.DamagedFileError(f"{folder / OPERATOR / 'plan.json'} is damaged. Restore it.") from None

    def write(self, folder: Path) -> None:
        storage.write_json(folder / OPERATOR / "plan.json", self.model_dump(mode="json"))

    def address(self, member: str, site: int, offset: int) -> Address:
        return Address(self.hosts.get(member, DEFAULT_HOST), self.port + PORTS_PER_SITE * site + offset)

    def require_addresses(self) -> None:
        servers = [f"{kind}-{site}" for site in range(len(self.sites)) for kind in ("head", "site")]
        for name, host in self.hosts.items():
            if name not in servers:
                raise UserError(f"--host names {name!r}, which is no head or hub here. {suggest(name, servers)}")
            require_host_name(host)
        if not 1 <= self.port <= 65536 - PORTS_PER_SITE * len(self.sites):
            count = PORTS_PER_SITE * len(self.sites)
            raise UserError(f"--port {self.port} is the first of {count} ports. Choose one from 1 to {65536 - count}.")


def authority_of(folder: Path) -> Authority:
    return Authority(folder / OPERATOR)


def write_deployment(
    settings: Settings,
    folder: Path,
    *,
    hosts: Mapping[str, str] | None = None,
    port: int = DEFAULT_PORT,
    start_from: Path | None = None,
) -> list[str]:
    """Returns the members' names. The folder appears whole or not at all."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not empty. Choose a new folder for --out: its keys and ledgers must not be lost.")
    sites = [*settings.sources, settings.target]
    if len(sites) * min(settings.deploy.devices_per_site, settings.scenario.agent_count) > MAX_BUNDLES:
        raise UserError(f"That makes more than {MAX_BUNDLES:,} bundles. Lower deploy.devices_per_site.")
    names = [site.name for site in sites]
    plan = Plan(federation=secrets.token_hex(8), settings=settings, port=port, hosts=dict(hosts or {}), sites=names)
    plan.require_addresses()
    require_masks_fit(settings.discovery.public_masks, build_scenario(settings.scenario).layout)
    start = load_model(Run(start_from)) if start_from else None
    folder.resolve().parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".deploy-", dir=folder.resolve().parent))
    try:
        Authority.create(draft / OPERATOR)
        plan.write(draft)
        members = [name for index, site in enumerate(sites) for name in _write_site(plan, draft, index, site, start)]
        folder.mkdir(exist_ok=True)
        for entry in list(draft.iterdir()):
            entry.rename(folder / entry.name)
    except RefusedMessageError as error:
        raise UserError(f"The run in {start_from} does not fit these settings. {error}") from None
    finally:
        shutil.rmtree(draft)
    return members


def add_site(folder: Path, entry: Any, *, hosts: Mapping[str, str] | None = None) -> list[str]:
    """Bundles for a site that joins the first head without training. No running member has to change."""
    plan = Plan.read(folder)
    index = len(plan.sites)
    try:
        site = read_site(entry, "the site", f"site_{index}", plan.settings.scenario.factor_ranges)
    except ValueError as error:
        raise UserError(f"{error}.") from None
    if site.name in plan.sites:
        raise UserError(f"There is a site named {site.name!r} already. Give this one another name.")
    own = [f"head-{index}", f"site-{index}"]
    for name in (hosts or {}).keys() - set(own):
        raise UserError(f"--host names {name!r}, but the new site's head and hub are {' and '.join(own)}.")
    for path in (*folder.glob(own[0]), *folder.glob(f"device-{index}-*")):
        raise UserError(f"{path} exists, but the plan does not list it. Move it away: its keys must not be lost.")
    plan.sites.append(site.name)
    plan.hosts |= hosts or {}
    plan.require_addresses()
    members = _write_site(plan, folder, index, site, None)
    plan.write(folder)
    return members


def _write_site(
    plan: Plan, folder: Path, index: int, site: Site, start: tuple[Schema, dict[str, Tensor]] | None
) -> list[str]:
    settings, authority = plan.settings, authority_of(folder)
    sources, agents = [source.name for source in settings.sources], settings.scenario.agent_count
    shares = np.array_split(np.arange(agents), min(settings.deploy.devices_per_site, agents))
    devices = {f"device-{index}-{number}": share.tolist() for number, share in enumerate(shares)}
    trains, trial = index < len(sources), settings.deploy.plant == "trial"
    neighbours = head_graph(settings.federation.topology, len(sources))[index] if trains else [0]
    head_name, hub_name = f"head-{index}", f"site-{index}" if trial or len(devices) > 1 else None
    fleet, hub = plan.address(head_name, index, 0), plan.address(hub_name, index, 2) if hub_name else None

    def common(name: str) -> dict[str, Any]:
        return {
            "folder": folder / name,
            "name": name,
            "federation": plan.federation,
            "site": site.name,
            "settings": settings,
        }

    members = Members(revoked_keys=plan.revoked_keys)
    for name, hosted in devices.items():
        device = DeviceBundle(
            **common(name), joins_late=not trains, agents=hosted, head=fleet, hub=hub, hub_name=hub_name
        )
        device.save()
        DeviceLedger(device).write()
        members.devices[name] = authority.issue(device.credentials.folder, name, "device")

    def write_server(bundle: Bundle, address: Address) -> None:
        bundle.save()
        members.write(bundle.folder)
        authority.issue(bundle.credentials.folder, bundle.name, bundle.kind, [address.host])

    peers = {f"head-{other}": plan.address(f"head-{other}", other, 1) for other in neighbours}
    peer = plan.address(head_name, index, 1)
    head = HeadBundle(
        **common(head_name), trains=trains, sources=sources, fleet=fleet, peer=peer, neighbours=peers, devices=devices
    )
    write_server(head, fleet)
    model = new_head(head, start[0]) if start else None
    if model and start:
        model.adopt(start[1])
    HeadStore(head).save(HeadRecord(pretrained=start is not None), model, {})
    if hub_name and hub:
        write_server(SiteBundle(**common(hub_name), address=hub, devices=devices, trial=site if trial else None), hub)
    return [head_name, *([hub_name] if hub_name else []), *devices]
