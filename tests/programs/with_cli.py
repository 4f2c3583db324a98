from lightning.pytorch.cli import LightningCLI
from models import QUIET, Model

if __name__ == "__main__":
    LightningCLI(Model, trainer_defaults={"accelerator": "cpu", "devices": 2, "max_epochs": 1, **QUIET})
