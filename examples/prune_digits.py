"""Train a small residual CNN on scikit-learn's digits, cut most of its channels, and win the accuracy back.

python examples/prune_digits.py
"""

import argparse

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.benchmark import Timer

import fxcompress
from fxcompress import Prune

WIDTH, BATCH = 64, 64


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(WIDTH, WIDTH, 3, padding=1, bias=False) for _ in range(2))
        self.bn1, self.bn2 = nn.BatchNorm2d(WIDTH), nn.BatchNorm2d(WIDTH)

    def forward(self, x):
        return F.relu(x + self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(1, WIDTH, 3, padding=1), nn.Linear(WIDTH, 10)
        self.blocks = nn.Sequential(*(Residual() for _ in range(3)))

    def forward(self, images):
        return self.head(self.blocks(self.stem(images)).mean((2, 3)))


def train(module, images, labels, epochs):
    batches = [each for _ in range(epochs) for each in torch.randperm(len(images)).split(BATCH)]
    optimizer = torch.optim.AdamW(module.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, len(batches))
    module.train()
    for batch in batches:
        F.cross_entropy(module(images[batch]), labels[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return module.eval()


@torch.no_grad()
def show(name, module, images, labels):
    accuracy = 100 * float((module(images).argmax(1) == labels).float().mean())
    size = sum(each.nbytes for each in module.state_dict().values())
    timer = Timer("module(images)", globals={"module": module, "images": images}, num_threads=torch.get_num_threads())
    seconds = timer.blocked_autorange(min_run_time=1).median
    print(f"{name:28} {accuracy:5.1f}% {size / 1e3:6.0f} kB {seconds * 1e3:6.1f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=float, default=0.25)
    parser.add_argument("--epochs", type=int, default=12)
    options = parser.parse_args()
    torch.manual_seed(0)
    digits = load_digits()
    data = torch.tensor(digits.images, dtype=torch.float32)[:, None] / 16, torch.tensor(digits.target)
    images, test_images, labels, test_labels = train_test_split(
        *data, test_size=0.3, random_state=0, stratify=digits.target
    )

    model = train(Net(), images, labels, options.epochs)
    show("original", model, test_images, test_labels)

    plan, batches = Prune(unit="channels", keep=options.keep), images.split(BATCH)
    show("cut", fxcompress.compile(model, plan, example_inputs=batches[0]), test_images, test_labels)
    show("cut and refitted", fxcompress.compile(model, plan, calibration=batches), test_images, test_labels)

    trainable = train(fxcompress.training.prepare(model, plan, calibration=batches), images, labels, options.epochs)
    show("cut, refitted and trained", fxcompress.training.convert(trainable), test_images, test_labels)


if __name__ == "__main__":
    main()
