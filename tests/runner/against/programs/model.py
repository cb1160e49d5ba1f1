from torch import nn

IS_NEW = False


class Block(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case, self.up, self.down = case, nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        if self.case == "activation":
            return self.down(nn.functional.gelu(self.up(x), approximate="tanh"))
        return self.down(self.up(x).tanh())


class Net(nn.Module):
    def __init__(self, case, change):
        super().__init__()
        # The layers in front shift every name, so that some old names now belong to other parameters.
        front = [nn.Identity(), nn.Identity()] if change == "renamed" else []
        self.body = nn.Sequential(*front, nn.LayerNorm(8), Block(case), nn.LayerNorm(8), nn.Dropout(0.1))
        self.head, self.change = nn.Linear(8, 1), change

    def forward(self, x):
        if self.change == "reordered":
            return (self.body(x) * self.head.weight).flip(1).sum(1, keepdim=True) + self.head.bias
        return self.head(self.body(x))

    def never_called(self):
        return 1
