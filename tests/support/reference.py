"""Training without TorchRec: whole tables as plain tensors, and each update written out."""

import math

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import embedding_bag

from prectr.modules.embedding.tables import named_tables
from prectr.pipeline.training.build import build_model


class PlainTables(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.decays = tables.decays
        configs = tables.bags.embedding_bag_configs()
        self.table_of = {key: table.name for table in configs for key in table.feature_names}
        self.rows = nn.ParameterDict(
            {table.name: torch.randn(table.num_embeddings, tables.width) for table in configs}
        )

    def forward(self, features):
        return torch.stack(
            [
                embedding_bag(
                    own.values(), self.rows[self.table_of[key]], own.offsets()[:-1].long()
                )
                for key, own in features.to_dict().items()
            ],
            dim=1,
        )


def plain_model(config, stage, schema):
    model = build_model(config, stage, schema)
    for path, tables in named_tables(model).items():
        model.set_submodule(path, PlainTables(tables))
    return model


def read_whole(folder):
    """Saved tensors, joined in rank order, under `plain_model`'s names."""
    parts = {}
    for file in sorted(folder.glob("epoch-*/*.safetensors")):
        for name, tensor in load_file(file).items():
            if ".bags." in name:
                name = name.replace("bags.embedding_bags", "rows").removesuffix(".weight")
            parts.setdefault(name, []).append(tensor)
    return {name: torch.cat(own) if len(own) > 1 else own[0] for name, own in parts.items()}


def without_padding(saved, model):
    for name, tensor in model.state_dict().items():
        if ".rows." in name:
            assert not saved[name][:, tensor.shape[1] :].any()
            saved[name] = saved[name][:, : tensor.shape[1]]
    return saved


def train(model, config, stage, batches, steps_per_epoch, l2_period=1):
    """Cosine schedule, with a third of the steps to warm up. Returns each step's loss."""
    settings = config.stage(stage)
    named = dict(model.named_parameters())
    tables = [name for name in named if ".rows." in name]
    decays = {name: p.ndim > 1 and "bias" not in name for name, p in named.items()}
    by_adagrad = tables if config.tables.optimizer == "rowwise_adagrad" else []
    adamw = torch.optim.AdamW(
        {"params": [p], "weight_decay": settings.weight_decay * decays[name]}
        for name, p in named.items()
        if name not in by_adagrad
    )
    squares, losses = dict.fromkeys(by_adagrad, 0), []
    for step, batch in enumerate(batches):
        factor = (1 + math.cos(math.pi * step / len(batches))) / 2
        factor *= min(1, (step + 1) / max(1, len(batches) // 3))
        for group in adamw.param_groups:
            group["lr"] = settings.lr * factor
        model.zero_grad()
        loss = sum(model(batch).losses.values())
        loss.backward()
        adamw.step()
        with torch.no_grad():
            for name in by_adagrad:
                table = named[name]
                squares[name] += table.grad.square().mean(1, keepdim=True)
                # The kernel adds its 1e-8 to a root mean square over the padded width.
                eps = 1e-8 * math.sqrt(math.ceil(table.shape[1] / 4) * 4 / table.shape[1])
                table -= settings.table_lr * factor * table.grad / (squares[name].sqrt() + eps)
                if (step + 1) % l2_period == 0:
                    rate = settings.table_lr * factor / (squares[name].sqrt() + eps)
                    table *= (-rate * settings.table_l2 * decays[name] * l2_period).exp()
                table *= math.exp(-settings.table_decay * factor * decays[name] / steps_per_epoch)
        losses.append(loss.item())
    return losses
