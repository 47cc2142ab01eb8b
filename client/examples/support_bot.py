"""The backend of a support bot that stores nothing but its articles: python support_bot.py [HOST:PORT]

Each method of `SupportBot` is what one route of a web app would do. `main` plays a user's visit. One server runs it:

    warmturn-server serve --model ibm-granite/granite-4.0-350m \\
        --model sentence-transformers/all-MiniLM-L6-v2 --model cross-encoder/ms-marco-MiniLM-L6-v2
"""

import operator
import sys
import uuid

import warmturn

SYSTEM_PROMPT = "You are the support assistant of a bicycle shop. Answer briefly, from the articles that you are given."
ARTICLES = {
    "Returns": "You can return a bicycle within 30 days for a full refund.",
    "Shipping": "Shipping is free, and takes 3 days.",
    "Warranty": "The warranty on a frame lasts 5 years.",
    "Repairs": "Our workshop mends punctures and brakes on weekdays.",
    "Sizes": "Riders who are taller than 185 cm need a large frame.",
}
CANDIDATES = 3  # that the embeddings find, and the reranker then reads


class SupportBot:
    """It keeps only its articles' vectors, so any copy of the web app can serve any request."""

    def __init__(self, client: warmturn.Client) -> None:
        self._client = client
        self._vectors = dict(zip(ARTICLES, client.embed_many(ARTICLES.values()), strict=True))

    def retrieve(self, question: str) -> str:
        """Returns the title of the article that answers a question best."""
        wanted = self._client.embed(question, truncate=True)
        nearest = sorted(ARTICLES, key=lambda title: -sum(map(operator.mul, self._vectors[title], wanted)))[:CANDIDATES]
        (best,) = self._client.rerank(question, [ARTICLES[title] for title in nearest], top_n=1, truncate=True)
        return nearest[best.index]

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
        source = self.retrieve(question)
        return self._own(user, chat).generate(
            question,
            context=ARTICLES[source],
            reply_metadata={"source": source},
            keep_message_count=replacing,
            detach=True,
            max_tokens=max_tokens,
        )

    def name_chat(self, user: str, chat: str, question: str) -> None:
        """Has the model write a title, which it can while the answer is still streaming."""
        request = warmturn.Message("user", f"Write a title of two or three words for this question: {question}")
        title = self._client.chat_once([request], regex=r"[A-Z][a-z]+( [A-Za-z]+){1,2}", max_tokens=12).text
        self._own(user, chat).update(labels={"title": title})

    def rate(self, user: str, chat: str, vote: str) -> None:
        """Keeps the user's vote with the last answer."""
        *_, last = (session := self._own(user, chat)).transcript()
        session.update_message(last.id, {"vote": vote})

    def stop(self, user: str, chat: str) -> None:
        """Stops the answer, and keeps what there is of it."""
        self._own(user, chat).cancel_turn()

    def load(self, user: str, chat: str) -> list[warmturn.Message]:
        """Returns what a reloaded page shows. It waits for an answer that is being written."""
        session = self._own(user, chat)
        if running := session.info().running_turn:
            session.watch(running.request_id).result()
        return list(session.messages())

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
    bot.rate(user, chat, "up")
    with bot.ask(user, chat, question := "Within how many days can I get my money back?") as turn:
        next(turn)
        bot.name_chat(user, chat, question)  # and the tab is closed
    for message in bot.load(user, chat):
        print(f"Reloaded, {message.role}: {message.text}", *sorted(message.metadata.items()))

    other = bot.new_chat(user)
    next(turn := bot.ask(user, other, "Write a very long story about shipping, in ten chapters.", max_tokens=2000))
    bot.stop(user, other)
    print("Stopped:", turn.result().finish.reason)

    print("Chats:", [info.labels.get("title", info.preview) for info in bot.chats(user)])
    print("Deleted:", bot.delete_my_data(user), "and left", bot.chats(user))


if __name__ == "__main__":
    with warmturn.Client(*sys.argv[1:2]) as connection:
        main(SupportBot(connection))
