"""Runs the examples of the README and the docs, and follows their links.

In a block without a language, each line that starts with `tp-plan` is run. It must exit with 0, or
with 1 if it ends in the comment `# exits with 1`. A `text` block shows output: each of its
paragraphs must occur in what the last command before it printed. Output that depends on the machine
goes in a block without a language, and is not compared.

C++ snippets are left out: the C++ tests build and run the whole programs in examples/cpp.
"""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

import tp_plan

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(page, language=""):
    return [text for kind, text in BLOCK.findall(page.read_text()) if kind == language]


def commands(block):
    lines = block.splitlines()
    return [line for line in lines if line.startswith("tp-plan ") and "--backend cuda" not in line]


def has_commands(page):
    return any(commands(block) for block in blocks(page))


def name(page):
    return page.relative_to(ROOT).as_posix()


def run(line, folder):
    words = [sys.executable, "-m", "tp_plan", *shlex.split(line, comments=True)[1:]]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    printed = done.stdout + done.stderr
    status = 1 if line.endswith("# exits with 1") else 0
    assert done.returncode == status, f"{line}\n{printed}"
    assert done.stdout or status == 1, line
    return printed


def nccl_log(program, gpus, bytes_a_second):
    lines = [f"# Collective test starting: {program}"]
    lines += [
        f"# Rank {rank} Group 0 Pid 7 on host{rank // 8} device {rank % 8} [0x1b] NVIDIA H100"
        for rank in range(gpus)
    ]
    lines += ["# size count type redop root time algbw busbw #wrong time algbw busbw #wrong"]
    share = (gpus - 1) / gpus * (2 if program == "all_reduce_perf" else 1)
    for size in (2**power for power in range(20, 32, 2)):
        seconds = 40e-6 + size * share / bytes_a_second
        rate = size / seconds / 1e9
        timing = f"{seconds * 1e6:.1f} {rate:.2f} {rate * share:.2f} 0"
        lines += [f"{size} {size // 4} float sum -1 {timing} {timing}"]
    return "\n".join(lines)


def topology(gpus):
    names = [f"GPU{gpu}" for gpu in range(gpus)]
    rows = [[own, *(" X " if other == own else "NV18" for other in names)] for own in names]
    return "\n".join("\t".join(row) for row in [["", *names], *rows])


def megatron_log(milliseconds: list[int]) -> str:
    return "".join(
        f" iteration {step}/ {len(milliseconds)} | elapsed time per iteration (ms): {time}.0 |\n"
        for step, time in enumerate(milliseconds, 1)
    )


@pytest.fixture(scope="module")
def readers_files(tmp_path_factory):
    """What the pages take their reader to have."""
    folder = tmp_path_factory.mktemp("reader")
    config = transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, n_positions=128, vocab_size=99)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "gpt2")
    plan = tp_plan.plan(folder / "gpt2", "cpu:2", seq_len=16)
    plan.save(folder / "plan.json")
    tp_plan.run(plan).save(folder / "stats.json")
    (measured_run,) = blocks(ROOT / "docs/guides/calibrating.md", "json")
    texts = {
        "tokens.json": json.dumps([[1, 2, 3], [4, 5, 6]]),
        "train.jsonl": "".join(f'{{"input_ids": [1, 2, {last}]}}\n' for last in range(8)),
        "held-out.jsonl": '{"input_ids": [1, 2, 3]}\n',
        "prompts.json": json.dumps([[1, 2, 3, 4, 5]]),
        "runs.jsonl": measured_run,
        "other-runs.jsonl": measured_run,
        "train.log": megatron_log([21_000] + [7_400] * 19),
        "topo.txt": topology(8),
        "node.log": nccl_log("all_reduce_perf", 8, 400e9),
        "network.log": nccl_log("all_gather_perf", 32, 300e9),
    }
    for file, text in texts.items():
        (folder / file).write_text(text)
    shutil.copytree(ROOT / "examples", folder / "examples")
    return folder


@pytest.mark.parametrize("page", list(filter(has_commands, PAGES)), ids=name)
def test_the_commands_of_a_page_print_what_it_shows(page, readers_files, tmp_path):
    shutil.copytree(readers_files, tmp_path, dirs_exist_ok=True)
    printed = ""
    for language, block in BLOCK.findall(page.read_text()):
        if language == "":
            for line in commands(block):
                printed = run(line, tmp_path)
        elif language == "text":
            for paragraph in block.split("\n\n"):
                assert paragraph in printed


def test_the_clusters_graphs_and_runs_that_are_shown_can_be_used():
    shown = [text for page in PAGES for text in blocks(page, "json") if text.startswith("{")]
    documents = [json.loads(text) for text in shown]
    clusters = [document for document in documents if {"preset", "groups"} & set(document)]
    runs = [document for document in documents if "measured" in document]
    graphs = [document for document in documents if "ops" in document]
    assert clusters and graphs and runs
    for cluster in clusters:
        assert tp_plan.plan("llama-3-8b", cluster)
    for graph in graphs:
        assert tp_plan.verify(tp_plan.plan(graph, "cpu:2"))
    assert all("relative_error" in each for each in tp_plan.compare_runs(runs)["runs"])


def test_the_example_of_a_traced_module_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(blocks(ROOT / "docs/pytorch-modules.md", "python")[0], {})
    assert tp_plan.export("plan.json")["config"]["module"] == "TransformerEncoder"


def test_the_python_example_runs(tmp_path):
    (example,) = blocks(ROOT / "docs/python.md", "python")
    subprocess.run([sys.executable, "-c", example], cwd=tmp_path, check=True)
    assert tp_plan.simulate(tmp_path / "plan.json")


def anchors(page):
    titles = re.findall(r"^#+ (.*)$", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)(.*?)\)", BLOCK.sub("", page.read_text())):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), f"{name(page)}: {link}"
            assert not anchor or anchor in anchors(target), f"{name(page)}: {link}"
        assert page == README or f"]({name(page)}) |" in README.read_text()


def test_the_files_that_contributors_are_sent_to_exist():
    paths = re.findall(r"`([a-z]+/[\w/.-]*)`", (ROOT / "docs/contributing.md").read_text())
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []
