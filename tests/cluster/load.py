"""Chat load that runs in a pod, with the Python client's own defaults. It prints its progress as lines of JSON."""

import itertools
import json
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import warmturn

NUM_SESSIONS = 6
# The tiny model then writes a letter for each token, for long enough that some turn is always open.
SETTINGS = {"token_bias": dict.fromkeys(range(ord("a"), ord("z") + 1), 50), "max_tokens": 100, "temperature": 1}
TURNS_IN_A_SESSION = 20
STOP_FILE, PAUSE_FILE = Path("/tmp/stop"), Path("/tmp/pause")

turns, sources, failures, longest = [0] * NUM_SESSIONS, Counter(), [], [0.0]
paused = set()


def talk(number):
    with warmturn.Client(sys.argv[1], api_key=sys.argv[2]) as client:
        while not STOP_FILE.exists():
            try:
                session, said = client.create_session(system_prompt=f"Reader {number}", **SETTINGS), []
                for turn in itertools.takewhile(lambda _: not STOP_FILE.exists(), range(TURNS_IN_A_SESSION)):
                    started_at = time.monotonic()
                    reply = session.generate(str(turn)).result()
                    longest.append(time.monotonic() - started_at)
                    said += str(turn), reply.text
                    turns[number] += 1
                    sources[reply.finish.cache_source] += 1
                    time.sleep(0.3)
                    while PAUSE_FILE.exists():
                        paused.add(number)
                        time.sleep(0.3)
                    paused.discard(number)
                if [message.text for message in session.messages()] != said:
                    failures.append(f"session {session.id} does not hold each turn once")
            except Exception as error:
                failures.append(repr(error))
                time.sleep(1)


if __name__ == "__main__":
    threads = [threading.Thread(target=talk, args=(number,)) for number in range(NUM_SESSIONS)]
    for thread in threads:
        thread.start()
    is_running = True
    while is_running:
        time.sleep(1)
        is_running = any(thread.is_alive() for thread in threads)
        progress = {"turns": turns, "sources": sources, "failures": failures[:9], "longest": round(max(longest), 1)}
        print(json.dumps({**progress, "is_running": is_running, "is_paused": len(paused) == NUM_SESSIONS}), flush=True)
