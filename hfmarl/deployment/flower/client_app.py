"""The ClientApp. `app` is what a stock SuperNode loads; `hfmarl follower` makes its own around its handler."""

import logging
from collections.abc import Callable
from pathlib import Path

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp

from hfmarl.deployment.flower import relay
from hfmarl.deployment.flower.payload import unwrap, wrap
from hfmarl.errors import HfmarlError, UserError

log = logging.getLogger("hfmarl")


def refusal(order: Message) -> Message:
    """The same whatever went wrong: an exception's text may hold a device's data."""
    return Message(Error(code=0, reason="The device did not answer. Its own log says why."), reply_to=order)


def make_client_app(answer: Callable[[bytes, Context], bytes]) -> ClientApp:
    client_app = ClientApp()

    @client_app.train()
    def train(order: Message, context: Context) -> Message:
        return _reply(order, lambda: answer(unwrap(order), context))

    return client_app


def _reply(order: Message, produce: Callable[[], bytes]) -> Message:
    try:
        return Message(wrap(produce()), reply_to=order)
    except HfmarlError as error:
        log.warning("An order was not answered: %s", error)
    except Exception:
        log.exception("An order was not answered.")
    return refusal(order)


def _bundle(context: Context) -> Path:
    if "bundle" not in context.node_config:
        raise UserError("""Start flower-supernode with --node-config "bundle='PATH'", the device's bundle.""")
    return Path(str(context.node_config["bundle"]))


app = make_client_app(lambda order, context: relay.ask(_bundle(context), relay.ORDER, order))


@app.query()
def tell_name(order: Message, context: Context) -> Message:
    return _reply(order, lambda: relay.ask(_bundle(context), relay.NAME))
