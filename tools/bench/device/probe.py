"""An application that answers each message on `probe/ask` with the heap in use and the counters.

Asked "spooled", it answers with the bytes that wait for the uplink; asked "limits", with those.
"""

import gc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from midge import Broker
    from midge.local import Publication


def setup(broker: "Broker") -> None:
    def answer(question: "Publication") -> None:
        if question.payload == b"spooled":
            spooled = sum(spool.size for spool in broker.node.backlogs(b"U"))
            broker.publish("probe/answer", spooled, qos=0)
        elif question.payload == b"limits":
            broker.publish("probe/answer", broker.node.limits.__dict__, qos=0)
        else:
            gc.collect()
            used = gc.mem_alloc()  # type: ignore[attr-defined]
            broker.publish("probe/answer", [used, broker.node.monitor.counters], qos=0)

    broker.subscribe("probe/ask", answer, retained=False)
