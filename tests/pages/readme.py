"""A training script with large batches and many workers, and a small table."""

from pathlib import Path

Path("sensors.csv").write_text("heat,load,state\n0.5,3,idle\n9.5,8,fault\n")
Path("train.py").write_text("""\
import torch
from torch.utils.data import DataLoader, Dataset

class Photos(Dataset):
    def __len__(self):
        return 640

    def __getitem__(self, index):
        return torch.ones(3, 224, 224)

model = torch.nn.Linear(224, 1)
for batch in DataLoader(Photos(), batch_size=16, shuffle=True, num_workers=8):
    model(batch).mean().backward()
""")
