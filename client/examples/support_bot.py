"""The backend of a support bot that stores nothing itself: python support_bot.py [HOST:PORT]

Each method of `SupportBot` is what one route of a web app would do. `main` plays a user's visit.
"""

import re
import sys
import uuid
from collections.abc import Iterator

import warmturn

SYSTEM_PROMPT = "You are the support assistant of a bicycle shop. Answer briefly, from the articles that you are given."
ARTICLES = [
    "Returns: you can return a bicycle within 30 days for a full refund.",
    "Shipping: shipping is free, and takes 3 days.",
    "Warranty: the warranty on a frame lasts 5 years.",
]


def retrieve(question: str) -> str:
    """Returns the article that shares the most words with a question. A real bot would ask its search index."""
    words = set(re.findall(r"\w{4,}", question.lower()))
    return max(ARTICLES, key=lambda article: len(words & set(re.findall(r"\w+", article.lower()))))


class SupportBot:
    """It has no state, so any copy of the web app can serve any request."""

    def __init__(self, client: warmturn.Client) -> None:
        self._client = client

    def new_chat(self, user: str) -> str:
        """Starts a chat, and returns its id."""
        return self._client.create_session(system_prompt=SYSTEM_PROMPT, labels={"user": user}, max_tokens=60).id

    def chats(self, user: str) -> list[warmturn.SessionInfo]:
        """Returns a user's chats for the sidebar, newest first."""
        return list(self._client.list_sessions(labels={"user": user}, newest_first=True, omit_system_prompts=True))

    def typing(self, user: str, chat: str) -> None:
        """Gets the chat's cache ready for the question that is coming."""
        self._own(user, chat).warm()

    def ask(
        self, user: str, chat: str, question: str, replacing: int | None = None, max_tokens: int | None = None
    ) -> warmturn.Turn:
        """Streams the answer to a question, which may replace the message at a position and all that follow it."""
        return self._own(user, chat).generate(
            question, context=retrieve(question), keep_message_count=replacing, detach=True, max_tokens=max_tokens
        )

    def stop(self, user: str, chat: str) -> None:
        """Stops the answer, and keeps what there is of it."""
        self._own(user, chat).cancel_turn()

    def load(self, user: str, chat: str) -> Iterator[tuple[str, str]]:
        """Yields the roles and texts that a reloaded page shows. It waits for an answer that is being written."""
        session = self._own(user, chat)
        running, messages = session.info().running_turn, list(session.messages())
        shown = [*messages[: running.keep_message_count], *running.messages] if running else messages
        yield from ((message.role, message.text) for message in shown)
        if running:
            yield "assistant", session.watch(running.request_id).result().text

    def delete_my_data(self, user: str) -> int:
        """Deletes all of a user's chats, and returns how many there were."""
        return self._client.delete_sessions({"user": user})

    def _own(self, user: str, chat: str) -> warmturn.Session:
        """One API key serves all of the app's users, so the app checks whose chat it is."""
        session = self._client.session(chat)
        if session.info().labels.get("user") != user:
            raise PermissionError(f"chat {chat} is not {user}'s")
        return session


def main(bot: SupportBot) -> None:
    user = f"visitor-{uuid.uuid4().hex}"
    chat = bot.new_chat(user)
    print("Answer:", bot.ask(user, chat, "How long does shipping take?").result().text)
    print("Edited:", bot.ask(user, chat, "How many years is the warranty on a frame?", replacing=0).result().text)

    bot.typing(user, chat)
    with bot.ask(user, chat, "Within how many days can I return a bicycle?") as turn:
        next(turn)  # and the tab is closed
    for role, text in bot.load(user, chat):
        print(f"Reloaded, {role}: {text}")

    other = bot.new_chat(user)
    next(turn := bot.ask(user, other, "Write a very long story about shipping, in ten chapters.", max_tokens=2000))
    bot.stop(user, other)
    print("Stopped:", turn.result().finish.reason)

    print("Chats:", [info.preview for info in bot.chats(user)])
    print("Deleted:", bot.delete_my_data(user), "and left", bot.chats(user))


if __name__ == "__main__":
    with warmturn.Client(*sys.argv[1:2]) as connection:
        main(SupportBot(connection))
