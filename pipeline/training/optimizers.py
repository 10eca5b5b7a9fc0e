"""One optimizer over dense layers, fused tables and replicated tables."""

import math
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import nn
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

from prectr.modules.tables import Tables, named_tables
from prectr.pipeline.checkpoint import state_names
from prectr.pipeline.checkpoint.local_shards import Shard, drop_cached_rows, local_shards, shards_of
from prectr.pipeline.config.schema import StageSettings
from prectr.pipeline.sharding.planner import ADAGRAD_EPS

_SMALLEST_SCALE = 1e-10
_SHORTEST_PERIOD = 8


class FusedRule:
    """This rule updates tables with the kernel's row-wise Adagrad or Adam, then decays every row.

    FBGEMM's weight decay reaches only the rows in the batch, and on a CPU none. Here the decoupled
    decay lowers the tables' common scale (see `Readout`), and the learning rate is divided by that
    scale. That equals shrinking the whole table each step, at a cost that does not grow with it.

    An L2 penalty shrinks each row at that row's Adagrad learning rate, which takes a pass over the
    tables. So it is applied for many steps at once: as many steps as it takes to look up about as
    many rows as the tables have.
    """

    def __init__(
        self, tables: Tables, lr: float, decay_per_step: float, l2: float = 0, batch_size: int = 1
    ) -> None:
        self._tables = tables
        self._lr = lr
        self._decay = decay_per_step if tables.decays else 0.0
        self._l2 = l2 if tables.decays else 0.0
        looked_up = batch_size * len(tables.readout.keys)
        self._period = max(_SHORTEST_PERIOD, math.ceil(tables.rows / looked_up))
        self._factor = 1.0
        self._fused = tables.bags.fused_optimizer
        # A replicated table ignores the fused optimizer, and needs the same rule from outside.
        self._copies = {
            name: tables.bags.embedding_bags[name].weight
            for name, table in tables.bags.module_sharding_plan.items()
            if table.sharding_type == "data_parallel"
        }
        copies = list(self._copies.values())
        self._replicated = [RowWiseAdagrad(copies, eps=ADAGRAD_EPS)] if copies else []

    def state(self) -> Iterator[Shard]:
        """Yield this rank's part of the state, under names that no sharding changes."""
        for state in self._fused.state_dict()["state"].values():
            for name, value in state.items():
                if state_names.is_fused_moment(name):
                    yield from shards_of(name, value)
        for name, weight in self._copies.items():
            squares = self._replicated[0].state[weight]["sum"]
            yield from shards_of(state_names.adagrad_sums(name), squares[:, 0])

    def count_from(self, step: int) -> None:
        """Set the kernel's step count, on which Adam's bias correction depends."""
        self._fused.set_optimizer_step(step)

    def begin(self, factor: float) -> None:
        """Clear the gradients, and set this step's learning rate from the schedule's factor."""
        self._factor = factor
        for optimizer in (self._fused, *self._replicated):
            for group in optimizer.param_groups:
                group["lr"] = self._lr * factor / self._tables.readout.scale
            optimizer.zero_grad()
        # This only hands the learning rate to the kernel, which updates during backward.
        self._fused.step()

    def step(self, number: int) -> None:
        """Finish step `number`, counted from 1: update replicated tables and apply the decay."""
        for optimizer in self._replicated:
            optimizer.step()
        if self._l2 and number % self._period == 0:
            self._penalise(self._l2 * self._lr * self._factor * self._period)
        self._tables.readout.scale *= math.exp(-self._decay * self._factor)
        if self._tables.readout.scale < _SMALLEST_SCALE:
            self.fold_scale()

    def _penalise(self, strength: float) -> None:
        squares = {(shard.name, shard.first_row): shard.tensor for shard in self.state()}
        for name, rows, first, _, _ in local_shards(self._tables):
            sums = squares[state_names.adagrad_sums(state_names.key_of_table_weight(name)), first]
            kept = (-strength / sums.sqrt().add_(ADAGRAD_EPS)).exp_()
            rows.mul_(kept.to(rows.device)[:, None])
        drop_cached_rows(self._tables)

    def fold_scale(self) -> None:
        """Multiply the stored rows by the tables' common scale, and reset the scale to 1."""
        if self._tables.readout.scale != 1:
            for shard in local_shards(self._tables):
                shard.tensor.mul_(self._tables.readout.scale)
            drop_cached_rows(self._tables)
            self._tables.readout.scale = 1.0


class Optimizer:
    """The optimizer applies AdamW to the dense layers, and the chosen rule to the tables."""

    def __init__(
        self,
        model: nn.Module,
        settings: StageSettings,
        table_rule: str,
        table_decay: float,
        batch_size: int,
    ) -> None:
        """`table_decay` is the tables' decay in one step at the full learning rate."""
        self.factor = 1.0
        """The schedule's multiplier for the next step."""
        self._steps = 0
        self._lr = settings.lr
        all_tables = named_tables(model)
        prefixes = tuple(f"{path}." for path in all_tables)
        self.readouts = {path: tables.readout for path, tables in all_tables.items()}
        self._names = {parameter: name for name, parameter in model.named_parameters()}
        self._counts_steps = table_rule == "fused_adam"
        decayed: list[nn.Parameter] = []
        spared: list[nn.Parameter] = []
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and not name.startswith(prefixes):
                # Biases and normalisation weights are not decayed. DCN's biases are matrices.
                is_weight = parameter.ndim > 1 and not state_names.is_bias(name)
                (decayed if is_weight else spared).append(parameter)
        self._rules = {}
        for path, tables in all_tables.items():
            if tables.readout.frozen:
                continue
            if table_rule == "adamw":
                (decayed if tables.decays else spared).extend(tables.parameters())
            elif table_rule == "fused_adam":
                self._rules[path] = FusedRule(tables, settings.lr, table_decay)
            else:
                # The kernel averages squared gradients over the padding columns too.
                lr = settings.table_lr * math.sqrt(tables.width / tables.padded_width)
                self._rules[path] = FusedRule(
                    tables, lr, table_decay, settings.table_l2, batch_size
                )
        self._adamw = torch.optim.Adam(
            decayed,
            weight_decay=settings.weight_decay,
            decoupled_weight_decay=settings.decoupled_decay,
            fused=True,
        )
        self._adamw.add_param_group({"params": spared, "weight_decay": 0.0})

    def zero_grad(self) -> None:
        """Begin a step and set its learning rates, since fused tables update before `step`."""
        for group in self._adamw.param_groups:
            group["lr"] = self._lr * self.factor
        self._adamw.zero_grad()
        for rule in self._rules.values():
            rule.begin(self.factor)

    def step(self) -> None:
        self._adamw.step()
        self._steps += 1
        for rule in self._rules.values():
            rule.step(self._steps)

    def fold_scale(self) -> None:
        """Make the stored weights the true ones. Call it before they are saved."""
        for rule in self._rules.values():
            rule.fold_scale()

    def state(self, weights: Sequence[Shard]) -> Iterator[Shard]:
        """Yield this rank's shards of the optimizer state, to match its shards of the weights.

        Loading a checkpoint writes into these tensors.
        """
        places = {shard.name: shard for shard in weights}
        for group in self._adamw.param_groups:
            for parameter in filter(torch.numel, group["params"]):
                # Adam makes its state at the first step, and has none to load into before.
                state, name = self._adamw.state[parameter], self._names[parameter]
                for key in ("step", "exp_avg", "exp_avg_sq"):
                    if key not in state:
                        shape = () if key == "step" else parameter.shape
                        state[key] = torch.zeros(shape, device=parameter.device)
                yield from shards_of(state_names.optimizer_state(name, "step"), state["step"])
                # torch would take the moments of a sharded table for those of a whole one.
                for key in ("exp_avg", "exp_avg_sq"):
                    yield places[name]._replace(
                        name=state_names.optimizer_state(name, key), tensor=state[key]
                    )
        for path, rule in self._rules.items():
            for shard in rule.state():
                yield shard._replace(name=state_names.optimizer_state(path, shard.name))

    def restore(self, step: int, scales: Mapping[str, float]) -> None:
        """Restore the step count and the tables' scales, which `state` does not hold."""
        self._steps = step
        for path, readout in self.readouts.items():
            readout.scale = scales[path]
        for rule in self._rules.values() if self._counts_steps else ():
            rule.count_from(step)
