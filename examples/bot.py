from beeos import Harness

harness = Harness.from_env(agent_name="Echo")


@harness.on_prompt
def answer(prompt):
    yield "You said: "
    yield prompt.text


if __name__ == "__main__":
    harness.run()
