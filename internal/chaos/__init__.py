"""Seeded faults against a real runner process, and an independent check of the guarantees.

The runner gets prompts, calls and other agents' requests. Some handlers read history, think, use
tools and return files, and a third are async. Meanwhile the storm does all of this:

- It loses, delays, cuts, throttles or fails about 4% of all requests, or answers them as a proxy.
- It refuses large patches with 413, and brings outages and Retry-After waits of 35 s.
- It duplicates deliveries, cancels prompts, and floods one conversation.
- Every 100 operations it fences or expires the lease, or ends the process with SIGTERM or SIGKILL.
  After every second kill, a standby takes over.
- As often, it cuts the realtime socket, closes it for good, or withholds its tokens. The channel
  keeps no history, and a token lasts 5 s. It does not try a socket that goes silent.
- It presses Stop in all of these, and at ordinary moments.

The checker judges each reply's exact text, parts, files and history too. A request must get exactly
one answer if its handler began or its channel was known, and at most one otherwise.

No handler may begin more than 2 s after Cloud stored its Stop. An open reply must end within
--bound of the Stop, the end of an outage or its last delivery, whichever is latest. Since a lost
lease ends a reply too, the storm rests six times, and then nothing but the Stop can end it.

Four times in a run, the calls of some conversations fail or take 4 s each. Meanwhile a new prompt
and a Stop in other conversations must be answered within --bound.

With --without, the check for that mechanism must fail, and the tests show that it does.
"""
