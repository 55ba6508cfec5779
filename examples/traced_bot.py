"""An OpenTelemetry span for each operation, with the handler's own spans under it.

Run it with `harness-runner chat examples/traced_bot.py:harness`. It prints the spans to stderr.
"""

import sys
from contextlib import contextmanager
from typing import Iterator

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
from opentelemetry.trace import SpanKind

from beeos import Call, Harness, Prompt

provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(ConsoleSpanExporter(out=sys.stderr)))
tracer = provider.get_tracer("bot")
harness = Harness.from_env()


@harness.around
@contextmanager
def traced(call: Call) -> Iterator[None]:
    with tracer.start_as_current_span(call.method, kind=SpanKind.CONSUMER) as span:
        span.set_attribute("beeos.operation_id", call.operation_id)
        span.set_attribute("beeos.conversation_id", call.conversation_id or "")
        try:
            yield
        finally:
            if call.cancel_reason:
                span.set_attribute("beeos.cancel_reason", call.cancel_reason)


@harness.on_prompt
def answer(prompt: Prompt) -> Iterator[str]:
    yield "You said: "
    with tracer.start_as_current_span("look up"):
        yield prompt.text
