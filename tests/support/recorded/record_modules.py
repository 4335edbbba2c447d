"""Records what PyTorch makes of the modules in module_cases.py. Run it from tests/, with PyTorch installed:

python -m support.recorded.record_modules
"""

from types import SimpleNamespace

import numpy as np
import torch

from support.module_cases import OTHER_SIZES, RECORDED, SIZES, batch_for, cases, direction_for, weights_for


def outputs_of(module, batch):
    result = module(**batch)
    return result if isinstance(result, dict) else {"logits": result}


def record(case):
    module, found = case.module(), {}
    module.load_state_dict({name: torch.tensor(array) for name, array in weights_for(module).items()}, strict=False)
    for prefix, sizes in (("output", SIZES), ("other", OTHER_SIZES)):
        batch = {name: torch.tensor(array) for name, array in batch_for(case, sizes).items()}
        found |= {f"{prefix}/{name}": x for name, x in outputs_of(module.eval(), batch).items()}
    batch = {
        name: torch.tensor(array, requires_grad=array.dtype.kind == "f")
        for name, array in batch_for(case, SIZES).items()
    }
    outputs = outputs_of(module.train(), batch)
    sum((x * torch.tensor(direction_for(name, x.shape))).sum() for name, x in outputs.items()).backward()
    found |= {f"gradient/{name}": x.grad for name, x in (*module.named_parameters(), *batch.items()) if x.requires_grad}
    found |= {f"state/{name}": x for name, x in module.state_dict().items()}
    return {name: x.detach().numpy() for name, x in found.items()}


if __name__ == "__main__":
    functions = SimpleNamespace(**vars(torch) | vars(torch.nn.functional))
    every = cases(torch.nn, functions)
    np.savez_compressed(RECORDED, **{f"{name}/{key}": x for name in every for key, x in record(every[name]).items()})
