"""The examples on text train end to end with `datasets` and transformers, and one survives being killed."""

import json
import signal
from pathlib import Path

import pytest
from support import run

EXAMPLES = Path(__file__).resolve().parents[1] / "examples" / "pytorch"
pytestmark = pytest.mark.heavy

# Each run is a fork, since importing transformers takes longer than training.
RUNNER = """
import json, multiprocessing, os, runpy, signal, sys
import datasets, safetensors.torch, torch, transformers

sys.path.append(examples := sys.argv[1])
transformers.Trainer, transformers.BertForSequenceClassification, transformers.GPT2LMHeadModel

def run(name, *arguments):
    sys.argv[1:] = arguments
    return runpy.run_path(f"{examples}/{name}.py", run_name="__main__")

def fine_tune(folder, dies_at=None):
    step = transformers.Trainer.training_step

    def step_or_die(trainer, *arguments):
        if trainer.state.global_step == dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        with open(f"{folder}.steps", "a") as log:
            print(trainer.state.global_step, file=log)
        return step(trainer, *arguments)

    transformers.Trainer.training_step = step_or_die
    run("fine_tuning", folder)

codes = []
for arguments in ["whole"], ["killed", 18], ["killed"]:
    child = multiprocessing.get_context("fork").Process(target=fine_tune, args=arguments)
    child.start()
    child.join()
    codes.append(child.exitcode)
whole, killed = (safetensors.torch.load_file(f"{name}/checkpoint-36/model.safetensors") for name in ("whole", "killed"))
streaming = run("streaming")
results = {
    "codes": codes,
    "same weights": [torch.equal(whole[name], killed[name]) for name in whole],
    "streaming": streaming["history"],
    "words": sum(len(review["text"].split()) for review in streaming["make_reviews"](380)),
}
with open("results.json", "w") as file:
    json.dump(results, file)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", str(folder / "hub"))
        patch.setenv("HF_HUB_OFFLINE", "1")
        run(RUNNER, EXAMPLES, cwd=folder)
    return folder


def read(path):
    return json.loads(path.read_text())


def test_fine_tuning_that_is_killed_in_mid_epoch_resumes_to_the_same_weights(folder):
    results = read(folder / "results.json")
    assert results["codes"] == [0, -signal.SIGKILL, 0]
    assert list(map(int, (folder / "killed.steps").read_text().split())) == [*range(18), *range(15, 36)]
    assert len(results["same weights"]) > 10 and all(results["same weights"])
    assert read(folder / "whole/checkpoint-36/trainer_state.json")["log_history"][-1]["loss"] < 0.1


def test_streaming_sees_every_token_once_an_epoch_and_learns(folder):
    results = read(folder / "results.json")
    assert [epoch["tokens"] for epoch in results["streaming"]] == [results["words"]] * 3
    assert results["streaming"][-1]["loss"] < 0.5
