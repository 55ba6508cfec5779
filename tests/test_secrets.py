"""No key, credential, grant or token in logs, reprs, error texts or the state folder."""

import base64
import io
import json
import logging
import traceback

from beeos import BeeOSError, claims
from support import PATIENCE, READ


def test_secrets_stay_secret(cloud, harness, caplog, gate):
    caplog.set_level(1)
    shown = []

    def echo_headers(request):  # a server that quotes all it was sent
        quoting.message = f"{dict(request.headers)} {request.target} {request.body!r}"
        return request.operation != READ and b"boom" in request.body + request.target.encode()

    def failing(call):
        try:
            call()
        except BeeOSError as error:
            chain = traceback.format_exception(type(error), error, error.__traceback__)
            shown.extend([*chain, repr(error), vars(error), error.__context__])
        else:
            raise AssertionError("the call was meant to fail")

    @harness.on_prompt
    def answer(prompt):
        held, client = prompt._scope.leases, prompt.gateway
        shown.extend([prompt, held.report.call, held.ticket.delivery, harness.lease.current()])
        shown.extend(
            [prompt.chat.realtime_token(), client.tokens.canvas(), client.tokens.messaging()]
        )
        sent = client.files.upload(io.BytesIO(b"x"), file_name="f")
        shown.extend([client.files.resolve(sent["fileId"]), client.files.presign("a", "b")])
        shown.append(claims.Client(harness._core.setup.transport, harness.lease).next())
        failing(lambda: prompt.chat.deliver_cron(prompt.conversation_id, "boom"))
        failing(lambda: prompt.files.presign_output("boom"))
        failing(lambda: prompt.chat.history_boundary("boom", "prepare", {}))
        cloud.inject("storageGet", drop=True, times=3)
        failing(lambda: client.files.download(sent["fileId"], io.BytesIO()))
        yield "midway"
        gate.wait()

    quoting = cloud.inject("*", status=400, when=echo_headers, times=99)
    harness.on("session/clear")(lambda call: None)
    cloud.serve(harness)
    for socket in (harness.realtime, harness.terminal, harness.canvas):
        socket.start()
        socket.wait(PATIENCE)
        cloud.drop_socket(socket._core.name)
    cloud.call("session/clear").wait()
    prompt = cloud.prompt("hi")
    cloud.wait_until(lambda: prompt.text or prompt.response)
    assert prompt.text == "midway", caplog.text[-3000:]
    cloud.deliver({"executionGrant": prompt._ledger.grants[0]})
    files = [path.read_bytes() for path in cloud.state_dir.iterdir()]
    gate.set()
    prompt.wait()
    harness.stop()
    files += [path.read_bytes() for path in cloud.state_dir.iterdir()]
    shown += [
        harness._core.setup.settings,
        harness._core.setup.transport._core.key,
        vars(harness._core.setup.transport._core.key),
        harness.stats(),
    ]

    seed = base64.b64decode(json.loads(cloud.key_file.read_text())["privateKey"])
    secrets = [
        *(base64.b64encode(seed).decode(), seed.hex(), repr(seed)[2:-1], cloud.delivery_key),
        *cloud._leases.latest.credentials,
        *(grant[-40:] for ledger in cloud._operations.ledgers.values() for grant in ledger.grants),
        *cloud._realtime._tokens,
        *cloud._canvas._tokens,
        *cloud._files._signatures.values(),
        *cloud._control._committed,
        "messaging-",
    ]
    logged = [caplog.handler.format(r) for r in caplog.records if "localcloud" not in r.name]
    haystack = "\n".join([*logged, *map(repr, shown), *(data.decode("latin-1") for data in files)])
    assert len(secrets) > 14 and "runtimeRegister POST" in haystack and "[hidden]" in haystack
    assert [secret for secret in secrets if secret in haystack] == []
    assert any(record.levelno < logging.DEBUG for record in caplog.records)
