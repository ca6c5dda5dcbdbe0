"""Clone a policy from robomimic's demonstrations: behaviour_cloning.py DEMOS.hdf5 NEW_PATH"""

import subprocess
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

import rbstorage

if __name__ == "__main__":
    source, path = sys.argv[1:]
    subprocess.run([sys.executable, "-m", "rbstorage", "convert", source, path], check=True)
    train, validation = rbstorage.Episodes(path).split(0.8, seed=0)
    stats = train.statistics("actions")
    offsets = {"obs/agentview_image": [-1, 0], "actions": range(4)}  # See 2 steps, and plan 4.
    torch.manual_seed(0)
    eyes = nn.Sequential(nn.Conv2d(6, 16, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(8), nn.Flatten())
    policy = nn.Sequential(eyes, nn.Linear(16 * 8 * 8, 4 * len(stats["mean"])))
    optimizer = torch.optim.Adam(policy.parameters(), 1e-3)

    def loss_of(batch):
        frames = batch["obs"]["agentview_image"].movedim(-1, 2).flatten(1, 2) / 255
        actions = (batch["actions"] - stats["mean"]) / (stats["std"] + 1e-6)
        errors = (policy(frames).view_as(actions) - actions).square()
        return errors[~batch["is_pad"]["actions"]].mean()

    for epoch in range(8):
        for batch in DataLoader(train.windows(offsets), 32, shuffle=True, num_workers=2):
            optimizer.zero_grad()
            loss_of(batch).backward()
            optimizer.step()
        with torch.no_grad():
            losses = [loss_of(batch) for batch in DataLoader(validation.windows(offsets), 256)]
        print(f"Epoch {epoch}: validation loss {sum(losses) / len(losses):.3f}")
