"""transformers' ResNet."""

from typing import ClassVar

from benday.ir.types import Shape
from benday.models.builder import Symbol
from benday.models.pretrained.architecture import Architecture


class ResNet(Architecture):
    model_types: ClassVar = {"resnet": "ResNet"}
    prefix = "resnet"
    defaults: ClassVar = {
        "num_channels": 3,
        "embedding_size": 64,
        "hidden_sizes": [256, 512, 1024, 2048],
        "depths": [3, 4, 6, 3],
        "layer_type": "bottleneck",
        "hidden_act": "relu",
        "downsample_in_first_stage": False,
        "downsample_in_bottleneck": False,
    }

    def normalized(self, module: str, x: Symbol, shape: Shape, stride: int = 1) -> Symbol:
        return self.batch_norm(
            f"{module}.normalization", self.convolution(f"{module}.convolution", x, shape, stride), shape[1]
        )

    def block(self, x: Symbol, inputs: int, outputs: int, stride: int) -> Symbol:
        c, narrow, y = self.config, outputs // 4, x
        steps = [((inputs, outputs, 3), stride), ((outputs, outputs, 3), 1)]
        if c["layer_type"] == "bottleneck":
            first, second = (stride, 1) if c["downsample_in_bottleneck"] else (1, stride)
            steps = [((inputs, narrow, 1), first), ((narrow, narrow, 3), second), ((narrow, outputs, 1), 1)]
        for number, step in enumerate(steps):  # transformers has ReLU between them, whatever the config says
            y = self.normalized(f"layer.{number}", self.op.Relu(y) if number else y, *step)
        if inputs != outputs or stride != 1:
            x = self.normalized("shortcut", x, (inputs, outputs, 1), stride)
        return self.activation(c["hidden_act"], y + x)

    def body(self) -> Symbol:
        c, channels = self.config, self.config["embedding_size"]
        c.require("layer_type", "basic", "bottleneck")
        x = self.normalized("embedder.embedder", self.pixels(c["num_channels"]), (c["num_channels"], channels, 7), 2)
        x = self.op.MaxPool(self.activation(c["hidden_act"], x), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        for stage, (outputs, depth) in enumerate(zip(c["hidden_sizes"], c["depths"], strict=True)):
            for layer in range(depth):
                halves = not layer and (stage or c["downsample_in_first_stage"])
                with self.inside(f"encoder.stages.{stage}.layers.{layer}"):
                    x, channels = self.block(x, channels, outputs, 2 if halves else 1), outputs
        return x

    def other_outputs(self, hidden: Symbol) -> dict[str, Symbol]:
        return {"pooler_output": self.op.GlobalAveragePool(hidden)}

    def classify_image(self) -> Symbol:
        pooled = self.op.Flatten(self.op.GlobalAveragePool(self.features()))
        return self.label_scores("classifier.1", pooled, self.config["hidden_sizes"][-1])
