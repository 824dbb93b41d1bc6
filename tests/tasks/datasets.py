"""Data sets that loader workers import. This module imports only torch, so that they start quickly."""

import torch


class Squares(torch.utils.data.Dataset):
    def __getitem__(self, index):
        return index**2
