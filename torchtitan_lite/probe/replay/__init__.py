"""Takes each of a job's first steps again, on a plain twin of the model.

`calls` records the real forward calls and the gradients that enter them, `twin` repeats them, `writes` follows the
real gradients to the update, and `recorder` records both. compare/replay.py compares the two.

Each call is checked on the inputs and output gradients that it really got, so a pipeline that sends the wrong
microbatch is not seen. Replay runs in a repeat of the test, so it misses a fault that does not recur, such as a race.
The random state and the globals that the model's code names are restored for the twin; other side effects recur.

A step is not checked:
- under FSDP1 over tensor parallel, `nn.DataParallel` or TorchScript, or when the whole step is compiled
- when the whole model is in a reentrant checkpoint, or in a lazy module's first step
- with a gradient penalty, a loss term left in a global, or weights that change between the two passes
- when no reduction is seen, a gradient is not finite, or two twins differ from each other
- when the twin raises, sends point to point, or needs over half of the rank's free memory

In these cases a sound script may differ from its twin, so agreement passes and a difference is not checked:
- dropout under inductor or tensor parallel, which draw other masks
- hooks that change values, and DDP communication hooks other than torch's default ones
- a tensor-parallel model with an attribute such as `n_heads`, which the script may have divided
- gradients on their way to master weights, or that are cleared, clipped or edited between a step's passes
- `torch.autograd.grad` on parameters, or a number on a class or in a global that changed during the call
- ranks whose gradients have unequal positive weights, or that take different numbers of steps
"""
