"""python launch/chat.py --model RUN/model"""

import sys
from contextlib import suppress

from shardtune.configs.chat import ChatSettings
from shardtune.launch.console import command, say


@command("chat", ChatSettings)
def main(settings: ChatSettings) -> None:
    """Talk to a model, with the prompt style and profile that it was trained on. Each line is one message."""
    from shardtune.trainers.lm.chat import Conversation

    conversation, on_terminal = Conversation(settings), sys.stdin.isatty()
    if on_terminal:
        say("An empty line lets the model speak, /new starts over, and Ctrl-D leaves.")
    with suppress(EOFError):
        while True:
            line = input("you: " * on_terminal).strip()
            if line == "/new":
                conversation.start_over()
            elif line or on_terminal:
                speaker = f"{conversation.name or 'model'}: " * on_terminal
                say(speaker + conversation.reply_to(line))


if __name__ == "__main__":
    main()
