"""What users do with the files that a release wrote. Each runs in a copy of their folder, and returns plain data."""

import json
from pathlib import Path

import numpy as np

import benday as bd
from support.checkpoints import batch_for, direction_for, trainer_for
from support.helpers import labelled, normal, perceptron, result_of, run_onnxruntime

#: All else is left to the defaults, which a later release may change for new runs but not for one that it resumes.
TEXT_JOB = "train encoder noisy_reviews.csv --text review --epochs 4 --checkpoint text.state -o resumed.onnx"
JOB_WITHOUT_DROPOUT = TEXT_JOB.replace("encoder", "steady_encoder").replace("text.state", "steady.state")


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


def resume_a_stopped_text_job():
    """Its dropout draws other masks in other releases, so only the epochs before the stop must agree."""
    result = result_of(*TEXT_JOB.split(), cwd=".")
    return {"steps": result["steps"], "history": result["history"][:2]}


def resume_a_stopped_text_job_without_dropout():
    result = result_of(*JOB_WITHOUT_DROPOUT.split(), cwd=".")
    kept = {key: result[key] for key in ("steps", "loss", "best_step", "validation", "history")}
    return kept | {"predictions": bd.predict("resumed.onnx", "reviews.csv")}


def predict_with_a_transformers_folder():
    job = bd.prepare("classifier", "reviews.csv")
    return {"labels": job.labels, "predictions": bd.predict("classifier", "reviews.csv")}


def predict_with_a_peft_folder():
    """Its base has moved since, so the user first says where that is now."""
    config = Path("adapter/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": "../encoder"}))
    return {"parameters": sorted(bd.load("adapter").parameters), "predictions": bd.predict("adapter", "reviews.csv")}


def replace_the_output_folders():
    """Only a folder's manifest shows that nothing in it is the user's own."""
    job = bd.prepare("encoder", "reviews.csv", text="review", validation=0)
    for folder in ("classifier", "adapter"):
        bd.Trainer(job.model, job.loss).export(folder, format="transformers")
    return {"has adapter": Path("adapter/adapter_config.json").exists()}


def device_trainer():
    return bd.Trainer(perceptron(), bd.CrossEntropy("logits"), bd.AdamW(lr=0.1), frozen="first.bias")


def resume_from_a_device():
    trainer = device_trainer()
    trainer.restore("device.state")
    loss = float(trainer.step(labelled(seed=2))["loss"])
    return {"loss": loss, "steps": trainer.step_count} | listed(trainer.parameters)


def generate_with_an_onnx_file():
    """The file's generation settings forbid the special tokens, and any token that has come before."""
    return bd.generate("writer.onnx", ["the film was"], max_new_tokens=6)


def train_the_marked_nodes():
    """In training, the file's dropout is on and the row of its padding token is fixed."""
    model = bd.load("marked.onnx")
    batch = batch_for({}, model.inputs)
    logits = bd.Runner(model).run(batch)["logits"]
    trainer = trainer_for(model, direction_for(batch, logits.shape), seed=3)
    name = "distilbert.embeddings.word_embeddings.weight"
    before = np.array(trainer.parameters[name])
    loss = float(trainer.step(batch)["loss"])
    moved_rows = np.flatnonzero((trainer.parameters[name] != before).any(axis=1))
    return {"logits": logits.tolist(), "loss": loss, "moved rows": moved_rows.tolist()}


USES = [
    resume_a_trainer,
    resume_a_command,
    read_the_parameters,
    predict_with_each_task,
    resume_and_merge_adapters,
    follow_priorities,
    resume_a_stopped_text_job,
    resume_a_stopped_text_job_without_dropout,
    predict_with_a_transformers_folder,
    predict_with_a_peft_folder,
    replace_the_output_folders,
    resume_from_a_device,
    generate_with_an_onnx_file,
    train_the_marked_nodes,
]
