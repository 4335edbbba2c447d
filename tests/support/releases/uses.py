"""What users do with the files that a release wrote. Each runs in a copy of their folder, and returns plain data."""

import numpy as np

import benday as bd
from support.helpers import labelled, normal, result_of, run_onnxruntime


def network_trainer():
    """It has frozen weights, running statistics, dropout and a dynamic loss scale."""
    options = {"frozen": ["first.*"], "loss_scale": "dynamic", "seed": 7}
    return bd.Trainer(bd.load("network.onnx"), bd.CrossEntropy("logits"), bd.SGD(lr=0.05, momentum=0.9), **options)


def steps_on(trainer, steps):
    batches = ({"images": normal(12, 1, 8, 8, seed=step), "labels": np.arange(12) % 10} for step in steps)
    return [float(trainer.step(batch)["loss"]) for batch in batches]


def listed(arrays):
    return {name: array.tolist() for name, array in arrays.items()}


def resume_a_trainer():
    trainer = network_trainer()
    trainer.restore("network.state")
    losses = steps_on(trainer, range(3, 6))
    trainer.export("tuned.onnx")
    logits = run_onnxruntime("tuned.onnx", {"images": normal(2, 1, 8, 8)})["logits"].tolist()
    return {"losses": losses, "steps": trainer.step_count, "scale": trainer.loss_scale, "logits": logits}


def resume_a_command():
    arguments = ["--epochs", 32, "--validation", 0.5, "--checkpoint", "regressor.state"]
    result = result_of("train", "regressor.onnx", "noise.csv", *arguments, "-o", "tuned.onnx", cwd=".")
    return result | listed(bd.load("tuned.onnx").parameters)


def read_the_parameters():
    return {name: list(bd.load(f"{name}.onnx").parameters) for name in ("network", "adapted", "text")}


def predict_with_each_task():
    inputs = {"table": "noise.csv", "text": "reviews.csv", "image": "photo.png"}
    found = {name: bd.predict(f"{name}.onnx", path) for name, path in inputs.items()}
    return {name: {column: cells[:4] for column, cells in columns.items()} for name, columns in found.items()}


def resume_and_merge_adapters():
    trainer = bd.Trainer(bd.load("adapted.onnx"), bd.CrossEntropy("logits"), bd.Adam(lr=0.1))
    trainer.restore("adapted.state")
    trainer.step(labelled(seed=1))
    trainer.export("merged.onnx")
    return listed(bd.load("merged.onnx").parameters)


def follow_priorities():
    plan = bd.Runner(bd.load("priorities.onnx")).plan({"x": normal(8, 8)})
    return [[each["variant"], each["priority"], each["outcome"]] for each in plan.to_json()["requests"]]


USES = [
    resume_a_trainer,
    resume_a_command,
    read_the_parameters,
    predict_with_each_task,
    resume_and_merge_adapters,
    follow_priorities,
]
