"""Simulated accuracy of pretrained all-MiniLM-L6-v2 on padded sentences, with and without `shrink-masks`.

Needs `pip install huggingface_hub "tokenizers>=1"`. The sentences are model-written.
"""

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from compiler import compile_model
from compiler.files.writing import serialize_model
from compiler.quantization.simulation import simulate
from patterns import Array
from patterns.semantics.runtime import Session

REPOSITORY, REVISION = "Xenova/all-MiniLM-L6-v2", "751bff37182d3f1213fa05d7196b954e230abad9"
SEQUENCE_LENGTH = 32
PADDING_ID = 0
CALIBRATION_SENTENCES = [
    "The ferry leaves at noon.",
    "She repaired the bicycle with parts from an old lawn mower.",
    "How many moons does Saturn have?",
    "Interest rates rose for the third quarter in a row, and house prices began to fall.",
    "Add the onions and stir until they are soft.",
    "No.",
    "The committee postponed its vote because two members were stuck at the airport in a snowstorm.",
    "A red fox crossed the frozen lake.",
    "Please reset my password.",
    "The patient reported a mild headache and some dizziness after the second dose.",
    "Our team lost 3 to 1 on Saturday.",
    "Compilers translate source code into instructions that a processor can execute.",
    "What a beautiful morning!",
    "The museum's new wing holds pottery, coins and textiles from the twelfth century.",
    "He never learned to swim.",
    "Heavy rain is expected along the coast tonight, with strong winds from the west by morning.",
    "Hello",
    "Good night.",
    "Call me tomorrow.",
    "The shop is closed.",
    "Why is the sky blue?",
    "Copper conducts electricity well.",
    "The children built a castle of sand.",
    "Voters will elect a new mayor in May.",
    "This jacket is too small, can I exchange it?",
    "The orchestra rehearsed the second movement twice.",
    "A leaking pipe flooded the basement while we were away.",
    "Smoking increases the risk of heart disease and stroke.",
    "The company announced a smaller and cheaper phone on Tuesday.",
    "Hikers should carry water, a map and warm clothes, even in summer.",
    "Rome was founded, according to legend, by twins whom a wolf had raised.",
    "If the test fails again, send me the log file and the exact command that you ran.",
]
EVALUATION_SENTENCES = [
    "The library closes early on Fridays.",
    "Two engineers inspected the bridge after the earthquake and found no cracks.",
    "Where can I buy a train ticket?",
    "Thanks.",
    "Bake the bread for forty minutes, then let it cool on a rack.",
    "The court rejected the appeal.",
    "Bees communicate the direction of flowers by dancing.",
    "My laptop will not connect to the office printer since the last update was installed.",
    "They sang until midnight.",
    "Exports of wheat and barley fell by 12 percent last year.",
    "Is this seat taken?",
    "The novel follows three sisters who inherit a failing vineyard in the south of France.",
    "Turn left at the second traffic light.",
    "Regular exercise lowers blood pressure.",
    "The telescope recorded a faint signal from a galaxy billions of light years away.",
    "I forgot my umbrella again.",
]


def tokenize_sentences(sentences: Sequence[str]) -> list[dict[str, Array]]:
    """Return the model's inputs for each of `sentences`, padded to `SEQUENCE_LENGTH` tokens."""
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json", revision=REVISION)).compile()
    samples = []
    for sentence in sentences:
        token_ids = [token_id for token_id in tokenizer.encode(sentence).ids if token_id != PADDING_ID]
        input_ids = np.array([token_ids + [PADDING_ID] * (SEQUENCE_LENGTH - len(token_ids))], np.int64)
        mask = (input_ids != PADDING_ID).astype(np.int64)
        samples.append({"input_ids": input_ids, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)})
    return samples


def compute_cosine(expected: Array, actual: Array) -> float:
    """Return the cosine similarity of the flattened arrays."""
    return float(np.vdot(expected, actual) / (np.linalg.norm(expected) * np.linalg.norm(actual)))


def measure_cosines(source: Session, simulated: Session, samples: list[dict[str, Array]]) -> Array:
    """Return, for each sample, the cosine similarity of the whole output and of its mean over the unpadded tokens."""
    cosines = []
    for feeds in samples:
        expected, actual = (session.run(feeds)["last_hidden_state"] for session in (source, simulated))
        is_token = feeds["attention_mask"] == 1
        pooled = compute_cosine(expected[is_token].mean(0), actual[is_token].mean(0))
        cosines.append((compute_cosine(expected, actual), pooled))
    return np.array(cosines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=["tidl", "bayes-e", "ax650"], metavar="TARGET")
    parser.add_argument("--skip", action="append", default=[], metavar="NAME", help="a rule or pass to skip")
    arguments = parser.parse_args()
    path = hf_hub_download(REPOSITORY, "onnx/model.onnx", revision=REVISION)
    calibration, evaluation = map(tokenize_sentences, (CALIBRATION_SENTENCES, EVALUATION_SENTENCES))
    options: dict[str, Any] = {"input_shapes": dict.fromkeys(calibration[0], (1, SEQUENCE_LENGTH))}
    print("| Target | Host nodes | int16 nodes | Predicted, int8 | Predicted | Output | Embedding | Worst embedding |")
    print("|---|" + "---:|" * 7)
    for target in arguments.targets:
        result = compile_model(path, target, calibrate=calibration, skip=arguments.skip, **options)
        cosines = measure_cosines(Session(path), Session(serialize_model(simulate(result))), evaluation)
        accuracy = result.precision.accuracy
        assert accuracy is not None
        counts = len(result.report.after.host_nodes), len(result.precision.wide_nodes)
        figures = accuracy.cosine_at_8_bits, accuracy.cosine, *cosines.mean(0), cosines[:, 1].min()
        print(f"| `{target}` |", " | ".join([*map(str, counts), *(f"{figure:.4f}" for figure in figures)]), "|")


if __name__ == "__main__":
    main()
