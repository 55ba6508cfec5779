"""The harness, which joins the clients, and what its handlers receive.

This is the path of one prompt. A call and another agent's request take it too, with no reply.

1. `delivery/_intake.py` reads a delivery, and renews it until it ends.
2. `_dispatch.py` parses it. If the journal knows that it began or ended, it is reported from there.
   Otherwise its params, deadline and grant are checked.
3. It waits in its conversation's lane of `_runtime/scheduler.py` for a worker, which does the rest
   in `_operation.py`.
4. `_report.py` registers the run and sends `started`.
5. `_stop.py` reads the conversation if the socket may have missed a Stop.
6. The journal records on the disk that the handler begins. It runs, and `chat/_reply.py` streams.
7. The journal records the verdict, which is the final response with the reply's content.
8. `_report.py` ends the reply, finishes the run and sends that response.
9. The journal marks it settled, and the delivery is acknowledged.

After a crash before step 6, the next delivery runs afresh. After one before step 7 it ends as
`outcome_unknown`, and after any later one it goes on from step 8.

`_session.py` starts these parts in order, and stops them in the opposite order. Each thread is a
daemon named `beeos-...`, and a stop joins them all. None polls while the harness is idle, but a
standby tries the state folder twice a second. Handlers and listeners run only on workers, the
event loop and callback threads, each with an empty context, unless the program lends its thread.
A signer runs on whichever thread makes a signed call.

Conversations share three things. A slow write to the journal delays every start and every delivery,
though not the Stop button or the lease. One client's listeners run one at a time. And deliveries
whose grant needs a key that is not cached wait for the same fetch.
"""

from ._call import Call, Prompt, Request
from ._harness import Harness

__all__ = ["Call", "Harness", "Prompt", "Request"]
