"""What a user would write in place of `robust`, with timm and scikit-learn.

It has the same network and features. It finds no lungs and no duplicates, makes no augmented copies, and has no guard,
calibration or report.

python -m benchmarks.plain_script fit|predict DATA MODEL
"""

import sys

import joblib
import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

command, data, model_file = sys.argv[1:]
device = "cuda" if torch.cuda.is_available() else "cpu"
network = timm.create_model("vit_small_patch14_dinov2.lvd142m", pretrained=True, img_size=168).eval().to(device)
normalise = transforms.Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
images = ImageFolder(data, transforms.Compose([transforms.Resize((168, 168)), transforms.ToTensor(), normalise]))

batches = []
with torch.inference_mode():
    for batch, _ in DataLoader(images, 32):
        options = {"norm": True, "stop_early": True, "intermediates_only": True}
        maps = torch.cat(network.forward_intermediates(batch.to(device), [3, 5, 7], **options), dim=1)
        batches.append(torch.cat([maps.mean(dim=(2, 3)), maps.std(dim=(2, 3))], dim=1).cpu().numpy())
features = np.concatenate(batches)

if command == "fit":
    head = make_pipeline(StandardScaler(), LogisticRegression(C=0.01, max_iter=1000))
    folds = cross_validate(head, features, images.targets, cv=5, return_estimator=True)
    joblib.dump(folds["estimator"], model_file)
    print(folds["test_score"])
else:
    print(np.mean([head.predict_proba(features) for head in joblib.load(model_file)], axis=0))
