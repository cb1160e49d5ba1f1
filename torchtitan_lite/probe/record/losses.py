"""Records what the losses of the first steps are computed from."""

from torchtitan_lite.compat.autograd import autograd_nodes
from torchtitan_lite.compat.tensors import plain_arithmetic
from torchtitan_lite.core.records import Broadcast, LossInputsRecord
from torchtitan_lite.probe import losses
from torchtitan_lite.probe.context import Instrument
from torchtitan_lite.probe.step import BackwardPass

_PASSES_READ = 4


class LossInputsRecorder(Instrument):
    subject, writes = "losses", (LossInputsRecord,)

    _passes = 0

    def before_backward(self, backward: BackwardPass) -> None:
        self._passes += 1
        if self._passes > _PASSES_READ:
            return
        nodes = list(autograd_nodes(root for root, _ in backward.roots))
        with plain_arithmetic():
            record = LossInputsRecord(
                step=self.context.step.number,
                shifts=sorted({one.shift for one in losses.predictions(nodes, losses.embedded_tokens(nodes))}),
                given_probabilities=sorted(set(losses.given_probabilities(nodes))),
                broadcasts=[Broadcast(*one) for one in sorted(set(losses.broadcasts(nodes)))],
            )
        self.context.write(record)
