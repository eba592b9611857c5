"""Writes tiny.ckpt, the small training checkpoint that the docs use. It needs torch."""

import argparse
from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn

torch.manual_seed(0)
layers = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
model = nn.Sequential(
    OrderedDict(embed=nn.Embedding(20, 8), layers=layers, head=nn.Linear(8, 20, bias=False))
)
model.head.weight = model.embed.weight
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
nn.functional.cross_entropy(model(torch.arange(19)), torch.arange(1, 20)).backward()
optimizer.step()
checkpoint = {
    "epoch": 3,
    "args": argparse.Namespace(lr=0.1, arch="tiny"),
    "state_dict": model.state_dict(),
    "optimizer": optimizer.state_dict(),
}
torch.save(checkpoint, Path(__file__).with_name("tiny.ckpt"))
