"""One device: it controls its plant, learns in the background, and answers its head."""

import logging
import threading
import time
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hfmarl.deployment.bundle import DeviceBundle
from hfmarl.deployment.codec import Arrays, decode, encode
from hfmarl.deployment.device_ledger import DeviceLedger, Outgoing
from hfmarl.deployment.device_model import DeviceModel
from hfmarl.deployment.device_outbox import Outbox
from hfmarl.deployment.device_store import Control
from hfmarl.deployment.driver import Driver
from hfmarl.deployment.hub import patience
from hfmarl.deployment.plant import CutShortError, DevicePlant
from hfmarl.deployment.protocol import Order, Reply, Survey, Upload, is_survey, survey_slots
from hfmarl.errors import RefusedMessageError, UserError
from hfmarl.federation.explorers import Explorers
from hfmarl.federation.followers import Followers
from hfmarl.federation.gradients import Experience, Models
from hfmarl.federation.messages import require_schema
from hfmarl.privacy.guarantee import GROUNDWORK
from hfmarl.privacy.mechanism import system_noise
from hfmarl.worlds.rollout import Actor

log = logging.getLogger("hfmarl")
POLL_SECONDS = 2.0
# A trial site with nothing to learn would otherwise spin.
TRIAL_PAUSE_SECONDS = 1.0
# Far beyond any honest head's lead. A survey spends every slot before it, and slot numbers are finite.
MAX_LEAD_SLOTS = 2**26


class Device:
    """`run` is the control loop, and `answer` is called from the thread that talks to the head."""

    def __init__(self, bundle: DeviceBundle, driver: Driver, stop: threading.Event) -> None:
        self._bundle, self._settings, self._stop = bundle, bundle.settings, stop
        self._ledger = DeviceLedger(bundle)
        self._outbox = Outbox(self._ledger.open(), bundle.settings.federation.deadline, stop)
        self._problems: dict[str, str | None] = {}
        self.plant = DevicePlant(bundle, driver, next_slot=self._ledger.next_slot, stop=stop)
        self.plant.interrupted = lambda: Control.read(bundle) != self._control
        self.model, self._control = DeviceModel(bundle, self.plant, self._ledger), Control.read(bundle)
        self.model.restore(self._control.version)
        self._order = Order(serial=0, task="wait")
        self._begun_task: int | None = None
        self._closed_task: int | None = None
        self._model_lock = threading.Lock()
        self._updates = 0

    def note(self, topic: str, problem: str | None) -> None:
        self._problems[topic] = problem

    def status(self) -> dict[str, Any]:
        parts = (self._ledger, self._outbox, self.model, self.plant)
        problems = (*(part.problem for part in parts), *self._problems.values())
        return {
            "task": "frozen" if self._control.frozen else self._order.task,
            "version": self.model.version,
            "factors": self.model.factors_in_units(),
            "episodes": self.plant.episodes,
            "fallback_steps": self.plant.fallbacks,
            "overrun_slots": self.plant.overruns,
            "updates": self._updates,
            "spent_slots": self._ledger.next_slot,
            "exhausted": self._exhausted(),
            "problems": [text for text in problems if text],
        }

    def answer(self, payload: bytes) -> bytes:
        """Take an order, and reply once there is an upload or a short while has passed."""
        try:
            self._take(*decode(self._bundle.federation, payload, Order))
            self.note("order", None)
        except RefusedMessageError as error:
            self.note("order", f"An order from the head was refused. {error}")
            self._stop.wait(POLL_SECONDS / 2)
            return encode(self._bundle.federation, self._reply(refused=True))
        with self._outbox.changed:
            since = time.monotonic()
            outgoing = self._outbox.changed.wait_for(self._ready_to_send, POLL_SECONDS)
            held_ms = int(1000 * (time.monotonic() - since))
            reply = self._reply(upload=outgoing.upload if outgoing else None, held_ms=held_ms)
        return encode(self._bundle.federation, reply, outgoing.tensors if outgoing else None)

    def _ready_to_send(self) -> Outgoing | None:
        """After a restart, an upload waits for the schema, since the head drops one that does not name it."""
        outgoing = self._outbox.held
        return outgoing if outgoing and (self.model.schema or outgoing.upload.kind == "moments") else None

    def _reply(self, *, upload: Upload | None = None, refused: bool = False, held_ms: int = 0) -> Reply:
        return Reply(
            next_slot=self.plant.next_slot,
            digest=self.model.schema.digest if self.model.schema else None,
            version=self.model.version,
            closed_task=self._closed_task,
            refused=refused,
            exhausted=self._exhausted() and self._outbox.settled(),
            held_ms=held_ms,
            upload=upload,
        )

    def _take(self, order: Order, arrays: Arrays) -> None:
        if order.serial < self._order.serial:
            raise RefusedMessageError("It is older than one already taken.")
        if order.first_slot > self.plant.next_slot + MAX_LEAD_SLOTS:
            raise RefusedMessageError("Its first slot is out of this device's reach.")
        if order.full_schema is not None:
            require_schema(order.digest or order.full_schema.digest, order.full_schema)
            self.model.adopt_schema(order.full_schema)
        if self.model.schema is not None and (order.task != "wait" or order.version is not None):
            require_schema(order.digest or "", self.model.schema)
        self._ledger.compare_with_head(order.received_to)
        # While the learner has the weights, the download waits for the head's next order.
        if self._model_lock.acquire(blocking=False):
            try:
                if not self._control.frozen:
                    if order.version is not None and self.model.schema:
                        self.model.download(order.version, arrays)
                    self._save()
            finally:
                self._model_lock.release()
        with self._outbox.changed:
            # In this order, or a survey could find the outbox still full.
            self._outbox.confirm(order.received_to)
            self._order = order

    def run(self) -> None:
        try:
            while not self._stop.is_set():
                with suppress(CutShortError):
                    self._turn()
        finally:
            self._outbox.close()
            with self._model_lock:
                self._save(now=not self._control.frozen)

    def _turn(self) -> None:
        if not self._obey(Control.read(self._bundle)):
            self.plant.rest()
            return
        order, acting = self._order, self.model.acting
        self.plant.resting_actor = partial(acting.actors.act, self.plant.link) if acting else None
        self.plant.purpose = order.task
        able = {"moments": True, "factors": self.model.schema, "refit": self.model.schema, "check": acting}
        if is_survey(order.task) and order.first_slot != self._begun_task and able[order.task]:
            self._survey(order.task, order.first_slot)
        elif acting is None or self.model.followers is None:
            self.plant.rest()
            self._pause(order)
        elif order.task == "train" and not self._bundle.joins_late:
            self._train(self.model.followers, acting, order.progress)
            if self._control.frozen or not self._ledger.trusted or self._exhausted():
                self._pause(order)
        else:
            for _ in self.plant.play(self._current_batch(), self.plant.resting_actor, lambda record: None):
                pass
            self._pause(order)

    def _pause(self, order: Order) -> None:
        if patience(self._bundle):
            self._outbox.wait(
                lambda: (self._order.task, self._order.first_slot) != (order.task, order.first_slot),
                TRIAL_PAUSE_SECONDS,
            )

    def _obey(self, control: Control) -> bool:
        """False while the learner has the weights: the plant cannot wait for it."""
        if control == self._control:
            return True
        if not self._model_lock.acquire(blocking=False):
            return False
        try:
            self.model.problem = None
            if control.version is not None:
                self.model.restore(control.version)
            elif control.frozen:
                self._save(now=True)
            self._control = control
        finally:
            self._model_lock.release()
        log.info("operator", extra={"fields": control.model_dump()})
        return True

    def _current_batch(self) -> range:
        """Batches lie on a fixed grid of slots, so the devices of a site agree on them without a word."""
        size = self._settings.train.episodes
        first = self.plant.next_slot // size * size
        return range(first, first + size)

    def _survey(self, kind: Survey, first_slot: int) -> None:
        """Play the slots that the head named, unless they have begun or are spent. Only a check is not at random."""
        slots = survey_slots(kind, first_slot, self._settings, joins_late=self._bundle.joins_late)
        schema, self._begun_task = self.model.schema, first_slot
        explorers = Explorers(self._bundle.scenario.layout, torch.tensor(self._bundle.agents), self.plant, self._ledger)
        fresh = first_slot >= max(self.plant.next_slot, self._ledger.next_slot)
        tensors: dict[str, Tensor] = {}
        stages = GROUNDWORK[:-1] if kind == "moments" else GROUNDWORK[-1:]
        willing = kind != "refit" or self._settings.adapt.explore
        self.note("survey", None if willing else "A refit at random was refused: adapt.explore is false here.")
        # Neighbours hear noised results before the upload exists, so the slots are recorded as spent first.
        if (
            willing
            and fresh
            and self._free()
            and self._ledger.affords(stages, slots)
            and self._ledger.record(slots.stop)
        ):
            with suppress(CutShortError):
                if kind == "moments":
                    tensors = vars(explorers.moments(slots, system_noise))
                elif schema is not None:
                    actor = self._checking_actor() if kind == "check" else None
                    tensors = vars(explorers.readings(schema.transition_model, slots, system_noise, actor))
        # Noised sums are always finite. A NaN is a neighbour that dropped out before the last exchange.
        if tensors and all(part.isfinite().all() for part in tensors.values()):
            outgoing = Outgoing(Upload(kind=kind, first_slot=slots.start, end_slot=slots.stop), tensors)
            self._outbox.in_background(partial(self._deliver_survey, outgoing, self.plant.slot_end()))
            self._outbox.wait(lambda: self._closed_task == first_slot, patience(self._bundle))
        else:
            self._closed_task = first_slot

    def _checking_actor(self) -> Actor | None:
        """Continuous actions that the state decides in full show little of their own effect."""
        followers, acting = self.model.followers, self.model.acting
        if followers and acting and self._settings.adapt.explore:
            return followers.exploring_actor(acting)
        return self.plant.resting_actor

    def _deliver_survey(self, outgoing: Outgoing, since: float) -> None:
        recorded = self._ledger.record(outgoing.upload.end_slot, outgoing)
        self._outbox.wait_for_tick(since)
        with self._outbox.changed:
            # A later survey may have been missed meanwhile.
            self._closed_task, self._outbox.held = self._begun_task, outgoing if recorded else None

    def _train(self, followers: Followers, acting: Models, progress: float) -> None:
        slots = self._current_batch()
        # Even a device that cannot learn from this batch plays it in full, since its neighbours need its values.
        pieces = list(
            self.plant.play(
                slots,
                followers.exploring_actor(acting),
                lambda record: followers.experience(acting, record, progress)[0],
            )
        )
        episodes = sum(piece.objective.columns[1] for piece in pieces)
        fresh = slots.start >= self._ledger.next_slot and 2 * episodes > len(slots)
        if self._free() and fresh and self._ledger.affords(["training"], slots):
            self._outbox.in_background(partial(self._learn, acting, pieces, slots, progress, self.plant.slot_end()))
        del pieces
        self._outbox.wait(self._outbox.settled, patience(self._bundle))

    def _free(self) -> bool:
        return self._ledger.trusted and not self._control.frozen and self._outbox.settled()

    def _exhausted(self) -> bool:
        return not self._ledger.affords(["training"], self._current_batch())

    def _learn(self, acting: Models, pieces: list[Experience], slots: range, progress: float, since: float) -> None:
        with self._model_lock:
            followers = self.model.followers
            if followers is None or self._control.frozen:
                return
            before = {name: live.clone() for name, live in followers.state().items()}
            change = followers.learn(acting, pieces, slots, progress=progress, noise=system_noise)
            pieces.clear()
            upload = Upload(kind="change", first_slot=slots.start, end_slot=slots.stop, version=int(change.versions[0]))
            outgoing = Outgoing(upload, dict(change.segments))
            recorded = self._ledger.record(slots.stop, outgoing)
            if not recorded:
                # After a crash, later uploads would carry a step that the ledger knows nothing of.
                for name, live in followers.state().items():
                    live.copy_(before[name])
            self.model.publish(followers)
            # With the lock held, or a download that is taken would show when the computing ended.
            self._outbox.wait_for_tick(since)
        if recorded:
            self._updates += 1
            with self._outbox.changed:
                self._outbox.held = outgoing

    def _save(self, *, now: bool = False) -> None:
        try:
            self.model.save(now=now)
            self.note("policy", None)
        except UserError as error:
            self.note("policy", str(error))
