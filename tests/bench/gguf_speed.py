"""Decoding from one Q4_K_M file, beside llama.cpp with that same file."""

from contextlib import ExitStack

from tests.bench import contenders
from tests.bench.rows import GOALS, K_QUANT, Workloads
from tests.bench.speed import OURS, add_llama_servers, race, report
from tests.support import llama_cpp
from tests.support.programs import ROOT
from warmturn_server.models import hub

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FILE = ROOT / "build/SmolLM2-1.7B-Instruct-Q4_K_M.gguf"


def write_file(scratch):
    if not FILE.exists():
        llama_cpp.convert((hub.locate(MODEL).folder, whole := scratch / "bf16.gguf", "--outtype", "bf16"))
        llama_cpp.quantize(whole, FILE.with_suffix(".partial"), "Q4_K_M").rename(FILE)
        whole.unlink()


def measure(_checkpoint, scratch, options):
    write_file(scratch)
    work = Workloads(hub.locate(MODEL).folder)
    with ExitStack() as stack:
        field = {OURS: stack.enter_context(contenders.warmturn_server(FILE, scratch, options.threads))}
        field |= add_llama_servers(stack, FILE, options, num_slots=1)
        for contender in field.values():
            contender.complete(list(range(100, 140)), 8)
        print(f"\n{FILE.name}, in tokens a second: median (range) of {options.rounds} rounds\n")
        print(f"| Row | warmturn | Fastest peer | Which | Ratio | Target | Other peers |\n{'|---' * 7}|")
        ratios = report(race(work.k_quant, field, options.rounds, drops_slow=False))
        report(race(work.medium, field, min(options.rounds, 3)))
    return ratios[K_QUANT] >= GOALS[K_QUANT][1]
