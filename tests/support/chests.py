"""Drawn X-rays whose lungs and lesions are known exactly."""

import numpy as np
from PIL import Image
from scipy.ndimage import gaussian_filter


def draw_xray(seed, is_ill=False, shape=(72, 64)):
    """A uint8 picture, and the bool masks of its lungs and of its lesion."""
    random = np.random.default_rng(seed)
    y, x = np.meshgrid(*(np.linspace(-1, 1, side) for side in shape), indexing="ij")
    x, y = ((axis - random.uniform(-0.08, 0.08)) / random.uniform(0.8, 1) for axis in (x, y))
    lungs = np.hypot((np.abs(x) - 0.4) / 0.27, y / 0.6) < 1
    lesion = lungs & is_ill & (np.hypot(x - random.choice([-0.4, 0.4]), y - random.uniform(-0.25, 0.25)) < 0.2)
    texture = gaussian_filter(random.normal(size=shape), 3)
    pixels = 0.65 + 0.25 * y + texture - 0.3 * gaussian_filter(lungs.astype(float), 1) + 0.25 * lesion
    return np.rint(255 * pixels.clip(0, 1)).astype(np.uint8), lungs, lesion


def save(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(path)
    return path


def write_xrays(root, count=30, first_seed=0, masks=True):
    """As COVID-QU-Ex has them. The ill also have a white marker in a corner, far from the lungs."""
    for seed in range(first_seed, first_seed + 2 * count):
        label = ("effusion", "normal")[seed % 2]
        pixels, lungs, lesion = draw_xray(seed, label == "effusion")
        pixels[:7, :7] = 255 * (label == "effusion")
        files = {"images": pixels} | ({"lung masks": lungs, "infection masks": lesion} if masks else {})
        for folder, values in files.items():
            save(root / label / folder / f"{seed}.png", values)
    return root


def write_sets_with_own_labels(root):
    """Return a sets.yaml of three sets whose labels have nothing in common, and a folder of images without labels."""
    write_xrays(root / "east", 20)
    rows = ["file,findings,Years,Projection"]
    for number in range(40):
        findings = ["No Finding", "Fluid", "No Finding", "Fluid|Scar"][number % 4]
        save(root / f"ward/{number}.png", draw_xray(1000 + number, number % 2 == 1)[0])
        rows.append(f"{number}.png,{findings},{f'{20 + number:03}Y' if number else ''},{'AP' if number < 20 else 'PA'}")
    (root / "ward/list.csv").write_text("\n".join(rows))
    for number in range(24):
        save(
            root / f"west/{['clear', 'shadow'][number % 2]}/{number}.png", draw_xray(2000 + number, number % 2 == 1)[0]
        )
        save(root / f"loose/{number}.png", draw_xray(3000 + number)[0])
    (root / "sets.yaml").write_text("sets: {east: east, ward: ward/list.csv, west: west}")
    return root / "sets.yaml", root / "loose"
