"""Changing who belongs: a member's own key, its certificate, and revocation."""

from pathlib import Path

from hfmarl.deployment.bundle import Bundle, DeviceBundle, HeadBundle, Members, SiteBundle, load_all, load_bundle
from hfmarl.deployment.planning import Plan, authority_of
from hfmarl.errors import UserError, suggest

MAX_REQUEST_BYTES = 2**16


def make_own_key(folder: Path) -> Path:
    """On the member's host: replace its key with one that no one else has seen. Returns the signing request."""
    credentials = load_bundle(folder, Bundle).credentials
    request = credentials.folder / "request.pem"
    request.write_bytes(credentials.make_key())
    return request


def enrol(folder: Path, name: str, request: Path) -> list[Path]:
    """On the operator's host: certify a member's key in place of its old one. Returns the files to hand out."""
    member, bundles = _find(folder, name)
    with request.open("rb") as file:
        signing_request = file.read(MAX_REQUEST_BYTES)
    hosts = [Plan.read(folder).address(name, 0, 0).host] if member.kind != "device" else []
    key = authority_of(folder).sign(signing_request, member.credentials.folder, name, member.kind, hosts)
    changed = [member.credentials.certificate]
    for keeper in _keepers(member, bundles):
        members = Members.read(keeper.folder)
        if isinstance(member, DeviceBundle):
            members.devices[name] = key
            changed.append(members.write(keeper.folder))
    return changed


def revoke(folder: Path, name: str) -> list[Path]:
    """Refuse a device's or a head's present key from now on. Returns the files to hand out."""
    member, bundles = _find(folder, name)
    if isinstance(member, SiteBundle):
        raise UserError(f"{name} is a hub, which only its own site's devices call. Stop it, or revoke those devices.")
    changed = []
    for keeper in _keepers(member, bundles):
        members = Members.read(keeper.folder)
        members.devices.pop(name, None)
        if isinstance(member, HeadBundle):
            members.revoked_keys.append(member.credentials.public_key())
        changed.append(members.write(keeper.folder))
    return changed


def _find(folder: Path, name: str) -> tuple[Bundle, list[Bundle]]:
    Plan.read(folder)
    bundles = {bundle.name: bundle for bundle in load_all(folder)}
    if name not in bundles:
        raise UserError(f"{folder} has no member {name!r}. {suggest(name, bundles)}")
    return bundles[name], list(bundles.values())


def _keepers(member: Bundle, bundles: list[Bundle]) -> list[Bundle]:
    """Those who decide whether to accept a member's key."""
    if isinstance(member, DeviceBundle):
        return [
            other for other in bundles if isinstance(other, HeadBundle | SiteBundle) and member.name in other.devices
        ]
    return [other for other in bundles if isinstance(other, HeadBundle) and other is not member]
